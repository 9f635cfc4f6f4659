#pragma once

#include <memory>
#include <span>

#include "tenfuse/backend.hpp"

namespace tenfuse {

/// A kind of device that the library can start by itself.
struct Provider {
  DeviceType type;
  /// At least 1. Throws BackendUnavailable with why there is none, and what to install.
  int (*device_count)();
  /// Called at most once for each index below the count, unless it throws. What it returns is never
  /// destroyed.
  std::shared_ptr<Backend> (*start)(int index);
};

/// Defined by the `library` layer, so that this one names no backend.
std::span<const Provider> builtin_providers();

}  // namespace tenfuse
