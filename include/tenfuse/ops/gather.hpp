#pragma once

// Reading and writing at int64 or int32 indices. All of these are differentiable, and give new
// tensors. An index outside its axis throws IndexOutOfRange: on a GPU, at the next read of a result
// at the latest.

#include <cstdint>
#include <optional>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The entries `indices` along `axis`, which the axes of `indices` replace. With no axis, `x` is
/// read in row-major order. A negative index counts from the end.
TENFUSE_API Tensor take(const Tensor& x, const Tensor& indices, std::optional<int64_t> axis = {});
/// `result[i, j] = x[i, indices[i, j]]`, for axis 1 of two. The two have as many axes, and
/// broadcast on all but `axis`. A negative index counts from the end.
TENFUSE_API Tensor take_along_axis(const Tensor& x, const Tensor& indices, int64_t axis = -1);

// These three are PyTorch's. Nothing broadcasts, and no index is negative. `index` has as many axes
// as `x`, and is no larger than `x` on any but `axis`, nor than `source` on any.

/// `result[i, j] = x[i, index[i, j]]`, for axis 1 of two.
TENFUSE_API Tensor gather(const Tensor& x, int64_t axis, const Tensor& index);
/// A copy of `x` with `result[i, index[i, j]] += source[i, j]`, in order of j.
TENFUSE_API Tensor scatter_add(const Tensor& x, int64_t axis, const Tensor& index,
                               const Tensor& source);
/// A copy of `x` with `result[i, index[i, j]] = source[i, j]`; `source` may be a number. Of equal
/// indices the last wins, and it alone has a gradient.
TENFUSE_API Tensor scatter(const Tensor& x, int64_t axis, const Tensor& index,
                           const Operand& source);

}  // namespace tenfuse
