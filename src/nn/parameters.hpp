#pragma once

// What layers with weights share.

#include "ops/core/narrowed.hpp"
#include "tenfuse/ops/random.hpp"

namespace tenfuse::nn {

/// Values uniform within ±1/sqrt(fan_in), as PyTorch starts a Linear or a convolution. Throws
/// DTypeMismatch in the name of `layer` unless `dtype` is floating.
Tensor uniform_parameter(const char* layer, const Shape& shape, int64_t fan_in, DType dtype,
                         Device device, const Generator& generator);

}  // namespace tenfuse::nn
