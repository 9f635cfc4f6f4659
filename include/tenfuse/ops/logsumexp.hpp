#pragma once

#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// `log(sum(exp(x)))` with no overflow; axes are as for `sum`, and integers give float32. Of
/// nothing, or of -inf alone, it is -inf, with a gradient of 0.
TENFUSE_API Tensor logsumexp(const Tensor& x, const Axes& axis = Axes::all(),
                             bool keepdims = false);

}  // namespace tenfuse
