#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

namespace tenfuse::cli {

/// As printf.
template <class... Arguments>
std::string format(const char* pattern, Arguments... arguments) {
  std::string text(std::snprintf(nullptr, 0, pattern, arguments...), ' ');
  std::snprintf(text.data(), text.size() + 1, pattern, arguments...);
  return text;
}

/// Such as "512,256".
inline std::string join(const std::vector<int64_t>& numbers, char separator) {
  std::string text;
  for (const int64_t number : numbers) {
    if (!text.empty()) text += separator;
    text += std::to_string(number);
  }
  return text;
}

}  // namespace tenfuse::cli
