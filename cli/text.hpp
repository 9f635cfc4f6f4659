#pragma once

#include <cstdio>
#include <string>

namespace tenfuse::cli {

/// As printf.
template <class... Arguments>
std::string format(const char* pattern, Arguments... arguments) {
  std::string text(std::snprintf(nullptr, 0, pattern, arguments...), ' ');
  std::snprintf(text.data(), text.size() + 1, pattern, arguments...);
  return text;
}

}  // namespace tenfuse::cli
