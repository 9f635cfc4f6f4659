#pragma once

#include <vector>

#include "tenfuse/io.hpp"
#include "tenfuse/optim.hpp"

namespace tenfuse::cli {

/// What float16 training multiplies its loss by, to keep small gradients above underflow. A step
/// whose gradients overflow is skipped and halves it; a hundred clean steps double it again. It all
/// happens on the device, so that a graph can replay it.
class LossScale {
 public:
  explicit LossScale(Device device);

  const Tensor& value() const { return value_; }
  /// Divides the gradients by the scale, and takes the step if they are finite.
  void step(const optim::Optimizer& optimizer) const;
  int64_t skipped_steps() const { return skipped_.item<int64_t>(); }
  /// Its own tensors, not copies.
  TensorMap state() const;

 private:
  Tensor value_;
  Tensor clean_;
  Tensor skipped_;
};

}  // namespace tenfuse::cli
