#pragma once

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// `index` as int64, with those in [-extent, 0) counted from the end.
Tensor wrap_indices(const char* op, const Tensor& index, int64_t extent);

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
