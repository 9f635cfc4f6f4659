#pragma once

// None of these waits for the device, so a captured step may call them. Parameters with no gradient
// are passed over.

#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse::nn {

/// The norm of all the tensors as one vector: a 0-d float32 on the first one's device, or float64
/// if any is that. `norm_type` is above 0, and may be infinite. It is not differentiable.
TENFUSE_API Tensor get_total_norm(const std::vector<Tensor>& tensors, double norm_type = 2);

/// Scales the gradients in place so that their total norm is at most `max_norm`, and returns the
/// norm from before. If that is not finite, neither are the gradients afterwards.
TENFUSE_API Tensor clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm,
                                   double norm_type = 2);

/// Limits each element of the gradients to ±`clip_value`, in place.
TENFUSE_API void clip_grad_value_(const std::vector<Tensor>& parameters, double clip_value);

}  // namespace tenfuse::nn
