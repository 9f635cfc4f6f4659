#pragma once

// These normalise over the last axes of `x`, whose sizes are `normalized_shape`, in one kernel.
// `weight` and `bias` have that shape, or are undefined. They take float64, float32, float16 and
// bfloat16, and the result has the dtype of `x`. They throw ShapeMismatch and DTypeMismatch.

#include <optional>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// `(x - mean) / sqrt(variance + eps) * weight + bias`, with the biased variance.
TENFUSE_API Tensor layer_norm(const Tensor& x, const Shape& normalized_shape,
                              const Tensor& weight = {}, const Tensor& bias = {},
                              double eps = 1e-5);

/// `x / sqrt(mean(x²) + eps) * weight`. `eps` defaults to the epsilon of the `compute_type`.
TENFUSE_API Tensor rms_norm(const Tensor& x, const Shape& normalized_shape,
                            const Tensor& weight = {}, std::optional<double> eps = {});

}  // namespace tenfuse
