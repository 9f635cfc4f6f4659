#pragma once

// Losses of the difference `d = x - target`. As `mse_loss`, they throw ShapeMismatch unless the two
// have one shape.

#include "tenfuse/ops/loss.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// `|d|`, times any `weight` of the same shape. A mean then divides by the weights' sum.
TENFUSE_API Tensor l1_loss(const Tensor& x, const Tensor& target,
                           Reduction reduction = Reduction::Mean, const Tensor& weight = {});
/// `d² / 2` where `|d|` is below a positive `delta`, and `delta * (|d| - delta / 2)` elsewhere,
/// times any `weight` of the same shape. A mean divides by the count, as in PyTorch.
TENFUSE_API Tensor huber_loss(const Tensor& x, const Tensor& target,
                              Reduction reduction = Reduction::Mean, double delta = 1,
                              const Tensor& weight = {});
/// `huber_loss` with a delta of `beta`, divided by that. With a `beta` of 0 it is `l1_loss`.
TENFUSE_API Tensor smooth_l1_loss(const Tensor& x, const Tensor& target,
                                  Reduction reduction = Reduction::Mean, double beta = 1);

}  // namespace tenfuse
