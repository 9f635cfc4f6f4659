#pragma once

// `Module::to` changes the memory and the dtype behind handles that other threads may hold. This
// process-wide readers-writer lock keeps that out of the middle of their ops.

#include "tenfuse/binding.hpp"

namespace tenfuse {

/// Holds off `Module::to` on other threads until it goes out of scope.
class UsingTensors {
 public:
  UsingTensors() { binding::begin_using_tensors(); }
  UsingTensors(const UsingTensors&) = delete;
  UsingTensors& operator=(const UsingTensors&) = delete;
  ~UsingTensors() { binding::end_using_tensors(); }
};

}  // namespace tenfuse
