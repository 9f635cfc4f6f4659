#pragma once

// Views share their input's memory, and are differentiable. A negative axis counts from the end;
// one out of range throws InvalidArgument.

#include <cstdint>
#include <optional>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The same elements in row-major order; one size may be -1. A copy if no strides give that view.
/// Throws ShapeMismatch.
TENFUSE_API Tensor reshape(const Tensor& x, const Shape& shape);
/// Axis `i` of the result is axis `axes[i]` of `x`.
TENFUSE_API Tensor permute_dims(const Tensor& x, const Shape& axes);
/// Swaps two axes.
TENFUSE_API Tensor transpose(const Tensor& x, int64_t axis0, int64_t axis1);
/// Swaps the last two axes.
TENFUSE_API Tensor matrix_transpose(const Tensor& x);
/// Python's `start:stop:step` along `axis`: bounds are clamped, and `step` may be negative.
TENFUSE_API Tensor slice(const Tensor& x, int64_t axis, std::optional<int64_t> start,
                         std::optional<int64_t> stop, int64_t step = 1);
/// Entry `index` along `axis`, which is dropped. Throws IndexOutOfRange.
TENFUSE_API Tensor select(const Tensor& x, int64_t axis, int64_t index);
/// Repeats `x` by zero strides. Throws BroadcastIncompatible.
TENFUSE_API Tensor broadcast_to(const Tensor& x, const Shape& shape);
/// Inserts an axis of size 1.
TENFUSE_API Tensor expand_dims(const Tensor& x, int64_t axis);
/// Drops an axis of size 1.
TENFUSE_API Tensor squeeze(const Tensor& x, int64_t axis);

}  // namespace tenfuse
