#include "cpu/attention/block_gemm.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/gemm/packing.hpp"
#include "cpu/kernels/kernels.hpp"

namespace tenfuse::cpu {
namespace {

/// The height of the next tile. One or two rows alone have too few sums in flight to fill the
/// pipeline, so the last two tiles share them.
int64_t next_height(const MicroKernel& kernel, int64_t remaining) {
  if (remaining <= kernel.rows) return remaining;
  return kernel.granule == 1 && remaining <= kernel.rows + 2 && kernel.rows > 2
             ? (remaining + 1) / 2
             : kernel.rows;
}

/// A panel of B stays in the first-level cache while the rows of A pass over it.
void multiply_panels(const MicroKernel& kernel, const Matrix& a, const Panels& b, int64_t depth,
                     const Panels& result, Extent extent, bool adds) {
  const int64_t width = kernel.columns();
  Tile tile{};
  tile.a_step = tile.ahead_step = a.row_step;
  tile.b_step = b.row_step;
  tile.depth = words_of(kernel, depth);
  tile.result_step = result.row_step;
  tile.ahead_advance = kWordsPerFetch * kernel.group * a.column_step;
  for (int64_t panel = 0; panel * width < extent.columns; ++panel) {
    const int64_t columns = std::min(width, extent.columns - panel * width);
    const TileKernel tallest = kernel.tile_kernel(kernel.rows, columns);
    tile.b = b.data + panel * b.panel_step;
    for (int64_t row = 0; row < extent.rows;) {
      const int64_t rows = next_height(kernel, extent.rows - row);
      tile.a = tile.ahead = a.at(row, 0).data;
      tile.result = result.data + panel * result.panel_step + row * result.row_step;
      tile.partial = adds ? tile.result : nullptr;
      (rows == kernel.rows ? tallest : kernel.tile_kernel(rows, columns))(tile);
      row += rows;
    }
  }
}

}  // namespace

Matrix take_a(Arena& arena, const MicroKernel& kernel, Extent extent) {
  return arena.take_matrix(kernel.a_dtype, {round_up(extent.rows, kernel.granule),
                                            words_of(kernel, extent.columns) * kernel.group});
}

std::byte* take_b(Arena& arena, const MicroKernel& kernel, Extent extent) {
  return arena.take(ceil_div(extent.columns, kernel.columns()) * panel_bytes(kernel, extent.rows));
}

Panels Panels::packed(const MicroKernel& kernel, const Matrix& b, Extent extent, std::byte* room) {
  pack_b(kernel, b, extent, room);
  return {room, panel_bytes(kernel, extent.rows), panel_line_bytes(kernel, extent.rows)};
}

Panels Panels::readable(const MicroKernel& kernel, const Matrix& b, Extent extent,
                        std::byte* room) {
  const bool is_readable = b.dtype == kernel.b_dtype && kernel.group == 1 && b.has_dense_rows() &&
                           extent.columns % kernel.lanes == 0;
  return is_readable ? of(kernel, b) : packed(kernel, b, extent, room);
}

void multiply(const MicroKernel& kernel, const Matrix& a, const Panels& b, int64_t depth,
              const Matrix& result, Extent extent) {
  multiply_panels(kernel, a, b, depth, Panels::of(kernel, result), extent, false);
}

Accumulator::Accumulator(const MicroKernel& kernel, Extent extent, Arena& arena)
    : kernel_(&kernel), columns_(round_up(extent.columns, kernel.lanes)) {
  panels_.row_step = kernel.columns() * int64_t{sizeof(float)};
  panels_.panel_step = round_up(extent.rows, kChunk) * panels_.row_step;
  panels_.data = arena.take(ceil_div(columns_, kernel.columns()) * panels_.panel_step);
}

Matrix Accumulator::panel(int64_t column) const {
  return Matrix::dense(panels_.data + column / kernel_->columns() * panels_.panel_step,
                       DType::Float32, kernel_->columns());
}

void Accumulator::add_outer_product(const Matrix& a, const Panels& b, int64_t depth,
                                    int64_t first_row, Extent extent) const {
  Panels rows = panels_;
  rows.data += first_row * rows.row_step;
  multiply_panels(*kernel_, a, b, depth, rows, extent, true);
}

void Accumulator::add(const Accumulator& other, int64_t rows) const {
  const int64_t width = kernel_->columns();
  for (int64_t column = 0; column < columns_; column += width) {
    const Matrix sums = panel(column), terms = other.panel(column);
    const int64_t count = std::min(width, columns_ - column);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < count; ++i) sums.row<float>(row)[i] += terms.row<float>(row)[i];
    }
  }
}

void Accumulator::clear() const {
  std::memset(panels_.data, 0, ceil_div(columns_, kernel_->columns()) * panels_.panel_step);
}

void Accumulator::scale_rows(int64_t first_row, int64_t rows, const float* factors) const {
  const int64_t width = kernel_->columns();
  const auto scale = attention_kernels(DType::Float32).scale_rows;
  for (int64_t column = 0; column < columns_; column += width) {
    scale(panel(column).at(first_row, 0), {rows, std::min(width, columns_ - column)}, factors);
  }
}

void Accumulator::store(int64_t first_row, Extent extent, const Matrix& target) const {
  for_each_piece({.extent = extent}, {extent.rows, kernel_->columns()}, [&](const Region& piece) {
    copy_block(panel(piece.column).at(first_row, 0), target.at(piece), piece.extent);
  });
}

}  // namespace tenfuse::cpu
