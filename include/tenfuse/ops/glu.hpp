#pragma once

#include <cstdint>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// `a * sigmoid(b)`, for the first and second half of a floating `x` along `axis`. Throws
/// ShapeMismatch if that is odd.
TENFUSE_API Tensor glu(const Tensor& x, int64_t axis = -1);

}  // namespace tenfuse
