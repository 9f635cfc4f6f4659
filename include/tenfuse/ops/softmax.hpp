#pragma once

// These take float64, float32, float16 and bfloat16.

#include <cstdint>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// exp(x) / sum(exp(x)) along `axis`. A row that is all -inf gives NaN.
TENFUSE_API Tensor softmax(const Tensor& x, int64_t axis = -1);
/// The logarithm of `softmax`, without its underflow.
TENFUSE_API Tensor log_softmax(const Tensor& x, int64_t axis = -1);
/// `output * (grad - sum(grad * output))` along `axis`, in one kernel.
TENFUSE_API Tensor softmax_bwd(const Tensor& grad, const Tensor& output, int64_t axis = -1);

}  // namespace tenfuse
