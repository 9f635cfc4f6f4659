#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace tenfuse::platform {

/// Nothing if the variable is unset or empty.
inline std::optional<std::string> environment_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace tenfuse::platform
