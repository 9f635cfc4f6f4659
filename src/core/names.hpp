#pragma once

#include <span>
#include <string>
#include <string_view>

#include "core/fail.hpp"

namespace tenfuse {

/// The one of `values` whose `name` is `text`. Throws InvalidArgument with the choices.
template <class Enum>
Enum parse_name(const char* what, std::string_view text, std::span<const Enum> values) {
  std::string choices;
  for (const Enum value : values) {
    if (name(value) == text) return value;
    choices.append(choices.empty() ? "" : ", ").append(name(value));
  }
  fail<InvalidArgument>(what, "unknown name \"", text, "\"; use one of ", choices);
}

}  // namespace tenfuse
