#pragma once

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// Throws DTypeMismatch unless `index` is int64 or int32.
void check_index_dtype(const char* op, const char* name, const Tensor& index);
/// Has the device check that each index is in [0, extent), as the kernels below do.
void check_indices(const char* op, const Tensor& index, int64_t extent);
/// `index` as int64, with those in [-extent, 0) counted from the end.
Tensor wrap_indices(const char* op, const Tensor& index, int64_t extent);

/// `x` at `index` along `axis`, which is not negative. `index` has the result's shape, and that is
/// the shape of `x` on every other axis. Differentiable.
Tensor gather_along(const char* op, const Tensor& x, int64_t axis, const Tensor& index);
/// The transpose of `gather_along`, added to `base`, or to zeros of `shape` if that is undefined.
Tensor scatter_along(const char* op, const Tensor& base, const Shape& shape, int64_t axis,
                     const Tensor& index, const Tensor& source);

/// A list of indices along `axis`, repeated to the shape of `x` on the other axes.
Tensor spread_indices(const char* op, const Tensor& x, int64_t axis, const Tensor& index);

/// Where `x` is not zero, in row-major order. Waits for the device.
Tensor flat_nonzero(const Tensor& x);

/// Indices in ascending order along an axis, for writes in which the last of equal ones wins.
struct SortedIndices {
  Tensor values;
  /// Where each came from.
  Tensor order;
  /// Whether no equal one follows it.
  Tensor is_last;

  /// `index` is not empty.
  SortedIndices(const char* op, const Tensor& index, int64_t axis);
};

/// For each element of `shape`, the position along `axis` of the last index that names it, plus 1;
/// 0 where none does. `index` is not empty.
Tensor last_writers(const char* op, const Shape& shape, int64_t axis, const Tensor& index);

}  // namespace tenfuse
