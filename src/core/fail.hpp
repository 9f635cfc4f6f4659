#pragma once

#include <sstream>
#include <string>
#include <string_view>

#include "tenfuse/error.hpp"

namespace tenfuse {

/// The parts, printed one after another.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

/// Throws `E` with the message "op: parts...".
template <class E, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(std::string_view op, const Parts&... parts) {
  throw E(concat(op, ": ", parts...));
}

}  // namespace tenfuse
