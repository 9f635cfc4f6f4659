#pragma once

// Random integers.

#include <cstdint>

#include "tenfuse/ops/random.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// Uniform in [low, high), and the same on every device; int64 by default. Throws InvalidArgument
/// if that range is empty, or the dtype does not hold it.
TENFUSE_API Tensor randint(int64_t low, int64_t high, const Shape& shape,
                           const TensorOptions& options = {},
                           const Generator& generator = default_generator());

/// `num_samples` int64 indices into a floating vector, or each row of a matrix, drawn in proportion
/// to its weights. It waits for the device, and throws InvalidArgument if a weight is negative or
/// not finite, or too few are positive. A captured graph reports that as a bad index instead.
TENFUSE_API Tensor multinomial(const Tensor& weights, int64_t num_samples, bool replacement = false,
                               const Generator& generator = default_generator());

}  // namespace tenfuse
