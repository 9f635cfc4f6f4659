#pragma once

// Tensors that are views of a storage that stands for blocks.

#include "tenfuse/quantized.hpp"

namespace tenfuse {

/// The same view of the same blocks, as `dtype`. Throws DTypeMismatch unless that is floating.
Tensor quantized_as(const Tensor& x, DType dtype);
/// The same view of a copy of the blocks.
Tensor quantized_on(const Tensor& x, Device device);

/// `weight` in the dtype of `x` if it is quantized, else as it is.
inline Tensor as_weight_for(const Tensor& weight, const Tensor& x) {
  return is_quantized(weight) ? quantized_as(weight, x.dtype()) : weight;
}

/// The values of `x` if it is quantized, else `x`.
inline Tensor dequantized(const Tensor& x) {
  return is_quantized(x) ? QuantizedTensor(x).dequantize(x.dtype()) : x;
}

/// Throws DTypeMismatch if `x` is quantized.
void check_dense(const char* op, const Tensor& x);

}  // namespace tenfuse
