#pragma once

// What layers with weights share.

#include "tenfuse/ops/random.hpp"

namespace tenfuse::nn {

/// Values uniform within ±1/sqrt(fan_in), as PyTorch starts a Linear or a convolution. Throws
/// DTypeMismatch in the name of `layer` unless `dtype` is floating.
Tensor uniform_parameter(const char* layer, const Shape& shape, int64_t fan_in, DType dtype,
                         Device device, const Generator& generator);

/// `parameter` rounded to the dtype of `x` if that is a narrower floating one, else as it is. It
/// may be undefined.
Tensor narrowed(const Tensor& parameter, const Tensor& x);

}  // namespace tenfuse::nn
