#pragma once

// Views [outer, extent, inner] are worked on as planes whose rows are the lines along the middle
// axis. A kernel's vectors then run either along a line, or across neighbouring lines.

#include <algorithm>
#include <cstdlib>

#include "cpu/planes.hpp"

namespace tenfuse::cpu {

/// Neighbouring lines lie along the inner axis, unless it is too short to fill a vector.
inline Planes planes_of_lines(const Shape& shape) {
  return {.row_axis = shape[2] >= 8 || shape[2] > shape[0] ? 2 : 0, .column_axis = 1};
}

/// Whether vectors should run across the lines. Along them they need `least` elements. A short
/// line goes across even alone, so that it has the bits that it has among others.
inline bool goes_across(const Matrix& lines, Extent extent, int64_t least) {
  if (extent.columns < least) return true;
  return extent.rows >= 8 && lines.row_step != 0 &&
         std::abs(lines.row_step) < std::abs(lines.column_step);
}

/// Calls `visit(values, piece)` in order, with each piece as dense rows of the compute type.
template <class Visit>
void for_each_widened(const Matrix& source, Extent extent, const Visit& visit) {
  const DType type = compute_type(source.dtype);
  if (source.dtype == type && source.has_dense_rows())
    return visit(source, Region{.extent = extent});
  constexpr int64_t kElements = 2048;
  alignas(64) std::byte buffer[kElements * sizeof(double)];
  const int64_t width =
      std::min(extent.columns, source.has_dense_rows() ? kElements : kElements / 16);
  const Matrix values = Matrix::dense(buffer, type, width);
  for_each_piece({.extent = extent}, {kElements / width, width}, [&](const Region& piece) {
    copy_block(source.at(piece), values, piece.extent);
    visit(values, piece);
  });
}

}  // namespace tenfuse::cpu
