#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "tenfuse/dtype.hpp"

namespace tenfuse::cpu {

struct Extent {
  int64_t rows = 0;
  int64_t columns = 0;

  Extent transposed() const { return {columns, rows}; }
};

/// A rectangle of a matrix.
struct Region {
  int64_t row = 0;
  int64_t column = 0;
  Extent extent{};

  Region transposed() const { return {column, row, extent.transposed()}; }
};

/// Calls `visit(piece)` for pieces of at most `limit` that cover `region`, row by row.
template <class Visit>
void for_each_piece(const Region& region, Extent limit, const Visit& visit) {
  const auto [rows, columns] = region.extent;
  for (int64_t row = 0; row < rows; row += limit.rows) {
    for (int64_t column = 0; column < columns; column += limit.columns) {
      visit(Region{region.row + row,
                   region.column + column,
                   {std::min(limit.rows, rows - row), std::min(limit.columns, columns - column)}});
    }
  }
}

/// Two axes of memory. Steps are in bytes, so that a matrix can be seen as one of a wider dtype.
struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::Float32;
  int64_t row_step = 0;
  int64_t column_step = 0;

  /// Rows of `columns` elements, one after another.
  static Matrix dense(void* data, DType dtype, int64_t columns) {
    return {static_cast<std::byte*>(data), dtype, columns * itemsize(dtype), itemsize(dtype)};
  }

  Matrix at(int64_t row, int64_t column) const {
    return {data + row * row_step + column * column_step, dtype, row_step, column_step};
  }
  Matrix at(const Region& region) const { return at(region.row, region.column); }
  Matrix transposed() const { return {data, dtype, column_step, row_step}; }
  bool has_dense_rows() const { return column_step == itemsize(dtype); }
  bool has_dense_columns() const { return row_step == itemsize(dtype); }

  template <class T>
  T* row(int64_t index) const {
    return reinterpret_cast<T*>(data + index * row_step);
  }
};

/// Copies between any strides. The dtypes are equal, or a pair that has a conversion kernel.
void copy_block(const Matrix& source, const Matrix& target, Extent extent);

/// Starts to bring the dense rows of a block into the second-level cache.
inline void prefetch_block(const Matrix& block, Extent extent) {
  // GCC drops a call to a function that does nothing but prefetch.
  asm volatile("");
  const std::byte* end = block.at(0, extent.columns).data;
  for (const std::byte* line = block.data; line < end; line += 64) {
    for (int64_t row = 0; row < extent.rows; ++row)
      __builtin_prefetch(line + row * block.row_step, 0, 2);
  }
}

}  // namespace tenfuse::cpu
