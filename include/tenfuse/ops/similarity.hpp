#pragma once

// These take floating tensors, add up in the `compute_type`, and round once.

#include <cstdint>

#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// `x / max(norm, eps)`, with the `p`-norm along `axis`. `p` is positive, and may be infinite.
TENFUSE_API Tensor normalize(const Tensor& x, double p = 2, const Axes& axis = 1,
                             double eps = 1e-12);

/// The dot product along `axis` of the two, broadcast, over their norms, each at least `eps`.
TENFUSE_API Tensor cosine_similarity(const Tensor& x1, const Tensor& x2, int64_t axis = 1,
                                     double eps = 1e-8);

}  // namespace tenfuse
