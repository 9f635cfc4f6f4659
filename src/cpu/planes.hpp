#pragma once

#include "cpu/matrix.hpp"
#include "tenfuse/descriptors.hpp"

namespace tenfuse::cpu {

/// Sees views of one shape as a stack of matrices: one axis gives the rows, another the columns,
/// and each combination of the rest is a plane.
struct Planes {
  static constexpr int64_t kNoAxis = -1;

  /// With `kNoAxis` there is one row.
  int64_t row_axis;
  int64_t column_axis;

  bool is_plane_axis(int64_t axis) const { return axis != row_axis && axis != column_axis; }

  Extent extent(const Shape& shape) const {
    return {row_axis == kNoAxis ? 1 : shape[row_axis], shape[column_axis]};
  }

  int64_t count(const Shape& shape) const {
    int64_t planes = 1;
    for (int64_t axis = 0; axis < shape.size(); ++axis)
      planes *= is_plane_axis(axis) ? shape[axis] : 1;
    return planes;
  }

  /// In elements.
  int64_t offset(const View& view, int64_t plane) const {
    int64_t total = 0;
    for (int64_t axis = view.shape.size() - 1; plane > 0; --axis) {
      if (!is_plane_axis(axis)) continue;
      total += plane % view.shape[axis] * view.strides[axis];
      plane /= view.shape[axis];
    }
    return total;
  }

  int64_t row_stride(const View& view) const {
    return row_axis == kNoAxis ? 0 : view.strides[row_axis];
  }

  Matrix matrix(const View& view, int64_t plane) const {
    const int64_t size = itemsize(view.dtype);
    return {view.data() + offset(view, plane) * size, view.dtype, row_stride(view) * size,
            view.strides[column_axis] * size};
  }
};

}  // namespace tenfuse::cpu
