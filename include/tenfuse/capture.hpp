#pragma once

#include <functional>
#include <memory>

#include "tenfuse/device.hpp"

namespace tenfuse {

/// A step that `capture` has recorded. It keeps every tensor that the step touches alive.
class TENFUSE_API Graph {
 public:
  /// Runs the step again, with the bits that calling it would give. It reads and writes the same
  /// memory each time, so give it new inputs with `assign`. Optimizers and generators move on, and
  /// a changed learning rate takes effect (see `Optimizer`); other host numbers stay as captured.
  void replay() const;

 private:
  friend Graph capture(const std::function<void()>& step, Device device);
  std::function<void()> replay_;
};

/// Runs `step` once, and keeps its kernels on `device` as one CUDA graph. There, `step` must not
/// read a result or copy to or from the host; that throws InvalidArgument. A device with no graphs
/// keeps `step` itself, and calls it on each replay.
TENFUSE_API Graph capture(const std::function<void()>& step, Device device = DeviceType::Cuda);

}  // namespace tenfuse
