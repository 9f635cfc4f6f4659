#pragma once

// The two indexing kernels, on which every op that takes indices is built.

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// Throws DTypeMismatch unless `index` is int64 or int32.
void check_index_dtype(const char* op, const char* name, const Tensor& index);
/// Has the device check that each index is in [0, extent), as the kernels below do.
void check_indices(const char* op, const Tensor& index, int64_t extent);

/// `x` at `index` along `axis`, which is not negative. `index` has the result's shape, and that is
/// the shape of `x` on every other axis. Differentiable.
Tensor gather_along(const char* op, const Tensor& x, int64_t axis, const Tensor& index);
/// The transpose of `gather_along`, added to `base`, or to zeros of `shape` if that is undefined.
Tensor scatter_along(const char* op, const Tensor& base, const Shape& shape, int64_t axis,
                     const Tensor& index, const Tensor& source);
/// The same in place, and not recorded. `target` is contiguous, and of a compute type.
void add_along(const char* op, const Tensor& target, int64_t axis, const Tensor& index,
               const Tensor& source);

/// A list of indices along `axis`, repeated to the shape of `x` on the other axes.
Tensor spread_indices(const char* op, const Tensor& x, int64_t axis, const Tensor& index);

/// The values of those rows of a quantized matrix that the column `index` names, in its dtype.
Tensor dequantized_rows(const char* op, const Tensor& matrix, const Tensor& index);

}  // namespace tenfuse
