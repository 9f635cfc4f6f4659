#pragma once

#include "platform/shared_library.hpp"

namespace tenfuse::webgpu {

/// wgpu-native 27 aborts when Vulkan fails a submission or a wait, as after a reset of the GPU, and
/// no callback comes first. While a watch lives, it takes this thread's such failures, and the
/// library sees success. After one, the device must not be used again.
class DriverWatch {
 public:
  /// Comes between `wgpu` and Vulkan, before its first instance is made. It does so on 64-bit
  /// Linux.
  static void install(const platform::SharedLibrary& wgpu);

  DriverWatch();
  DriverWatch(const DriverWatch&) = delete;
  DriverWatch& operator=(const DriverWatch&) = delete;
  ~DriverWatch();

  /// The first failure's `VkResult`, or 0.
  int failure() const { return failure_; }

 private:
  int failure_ = 0;
};

}  // namespace tenfuse::webgpu
