#pragma once

#include <initializer_list>
#include <span>
#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// A contiguous tensor whose values are unspecified.
TENFUSE_API Tensor empty(const Shape& shape, const TensorOptions& options = {});
TENFUSE_API Tensor zeros(const Shape& shape, const TensorOptions& options = {});
TENFUSE_API Tensor ones(const Shape& shape, const TensorOptions& options = {});
/// The dtype defaults to float32, int64 or bool, by the kind of `value`.
TENFUSE_API Tensor full(const Shape& shape, Scalar value, const TensorOptions& options = {});

/// These are contiguous, with the shape, dtype and device of `x`.
TENFUSE_API Tensor empty_like(const Tensor& x);
TENFUSE_API Tensor zeros_like(const Tensor& x);
TENFUSE_API Tensor ones_like(const Tensor& x);
TENFUSE_API Tensor full_like(const Tensor& x, Scalar value);

/// start, start + step, ... short of `stop`: int64 if all three are integers, else float32.
TENFUSE_API Tensor arange(Scalar start, Scalar stop, Scalar step = 1,
                          const TensorOptions& options = {});

/// A copy of row-major host memory that holds elements of `dtype`, at any alignment.
TENFUSE_API Tensor from_host(const void* data, DType dtype, const Shape& shape,
                             const TensorOptions& options = {});

/// A tensor on memory that is not copied. `first` is the address of element [0, ..., 0] on the CPU
/// or on CUDA, and `owner` is released with the last view.
TENFUSE_API Tensor from_memory(void* first, DType dtype, const Shape& shape, const Strides& strides,
                               Device device, std::shared_ptr<void> owner = {},
                               bool read_only = false);

/// A copy of `values`, with one axis.
template <Element T>
Tensor asarray(std::span<const T> values, const TensorOptions& options = {}) {
  return from_host(values.data(), dtype_of<T>, {std::ssize(values)}, options);
}
template <Element T>
Tensor asarray(std::initializer_list<T> values, const TensorOptions& options = {}) {
  return asarray(std::span<const T>(values.begin(), values.size()), options);
}
template <Element T>
Tensor asarray(const std::vector<T>& values, const TensorOptions& options = {}) {
  return asarray(std::span<const T>(values), options);
}

}  // namespace tenfuse
