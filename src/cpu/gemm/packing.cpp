#include "cpu/gemm/packing.hpp"

#include <cstring>

#include "cpu/arena.hpp"
#include "cpu/kernels/kernels.hpp"

namespace tenfuse::cpu {
namespace {

/// Packs rows of B into part of a panel whose words hold `group` rows each.
void pack_words(const Matrix& b, Extent extent, int64_t group, const Matrix& words) {
  int64_t done = extent.rows / group;
  if (b.has_dense_columns() && done > 0) {
    copy_block({b.data, words.dtype, itemsize(words.dtype), b.column_step}, words,
               {done, extent.columns});
  } else if (b.has_dense_rows()) {
    movement_kernels().interleave(b, words, {done, extent.columns});
  } else {
    done = 0;
  }
  for (int64_t row = done * group; row < extent.rows; ++row) {
    Matrix lane = words.at(row / group, 0);
    lane = {lane.data + row % group * itemsize(b.dtype), b.dtype, 0, lane.column_step};
    copy_block(b.at(row, 0), lane, {1, extent.columns});
  }
}

/// Deals each long row of B out to the panels, so that memory is read in order.
void pack_rows(const MicroKernel& kernel, const Matrix& b, Extent extent, std::byte* target) {
  const int64_t width = kernel.columns(), whole = extent.columns / width;
  const Matrix first = Matrix::dense(target, kernel.b_dtype, width);
  const int64_t bytes = panel_bytes(kernel, extent.rows);
  for (int64_t row = 0; row < extent.rows; ++row) {
    if (row + 4 < extent.rows) prefetch_block(b.at(row + 4, 0), {1, extent.columns});
    copy_block({b.at(row, 0).data, b.dtype, width * b.column_step, b.column_step},
               {first.at(row, 0).data, first.dtype, bytes, first.column_step}, {whole, width});
  }
  if (extent.columns == whole * width) return;
  copy_block(b.at(0, whole * width), Matrix::dense(target + whole * bytes, first.dtype, width),
             {extent.rows, extent.columns - whole * width});
}

void pad_rows(const MicroKernel& kernel, Extent extent, const Matrix& a) {
  const int64_t padding = words_of(kernel, extent.columns) * kernel.group - extent.columns;
  for (int64_t row = 0; padding > 0 && row < extent.rows; ++row) {
    std::memset(a.at(row, extent.columns).data, 0, padding * a.column_step);
  }
}

/// Whole panels of every kernel, and whole blocks of every format.
constexpr int64_t kStagedColumns = 256;

}  // namespace

int64_t words_of(const MicroKernel& kernel, int64_t depth) {
  return round_up(ceil_div(depth, kernel.group), kernel.granule);
}

int64_t packed_row_bytes(const MicroKernel& kernel, int64_t depth) {
  return staggered_step(words_of(kernel, depth) * kernel.group * itemsize(kernel.a_dtype));
}

void pack_a(const MicroKernel& kernel, const Matrix& a, Extent extent, const Matrix& target) {
  if (kernel.granule > 1 && a.has_dense_rows() && a.dtype == target.dtype)
    return movement_kernels().copy_lines(a, target, extent);
  // A column-major A is read in long runs, and fills a cache line of each packed row at a time.
  const Extent limit =
      a.has_dense_rows() ? extent : Extent{extent.rows, kCacheLine / target.column_step};
  for_each_piece({.extent = extent}, limit, [&](const Region& piece) {
    copy_block(a.at(piece), target.at(piece), piece.extent);
  });
  pad_rows(kernel, extent, target);
}

void pack_a(const MicroKernel& kernel, const LoadedMatrix& a, const Region& region,
            const Matrix& target) {
  a.load(region, target);
  pad_rows(kernel, region.extent, target);
}

int64_t panel_line_bytes(const MicroKernel& kernel, int64_t depth) {
  return kernel.runs_along_k ? staggered_step(depth * kernel.word_bytes())
                             : kernel.columns() * kernel.word_bytes();
}

int64_t panel_bytes(const MicroKernel& kernel, int64_t depth) {
  const int64_t lines = kernel.runs_along_k ? kernel.columns() : words_of(kernel, depth);
  return lines * panel_line_bytes(kernel, depth);
}

void pack_b(const MicroKernel& kernel, const Matrix& b, Extent extent, std::byte* target) {
  if (kernel.runs_along_k) {
    return copy_block(
        b, {target, kernel.b_dtype, kernel.word_bytes(), panel_line_bytes(kernel, extent.rows)},
        extent);
  }
  const int64_t width = kernel.columns(), bytes = panel_bytes(kernel, extent.rows);
  const int64_t whole_bytes = extent.rows / kernel.group * width * kernel.word_bytes();
  for (int64_t column = 0; column < extent.columns; column += width) {
    const int64_t filled = column + width <= extent.columns ? whole_bytes : 0;
    if (filled < bytes) std::memset(target + column / width * bytes + filled, 0, bytes - filled);
  }
  if (kernel.group == 1 && width > 1 && b.has_dense_rows() && extent.columns >= 8 * width) {
    return pack_rows(kernel, b, extent, target);
  }
  // Either way round, the source is read along a few long runs at a time.
  const int64_t depth = b.has_dense_rows() && width > 2 ? 8 * kernel.group : extent.rows;
  const DType word = kernel.group == 1 ? kernel.b_dtype : DType::Int32;
  for_each_piece({.extent = extent}, {depth, width}, [&](const Region& piece) {
    const Matrix panel = Matrix::dense(target + piece.column / width * bytes, word, width);
    if (kernel.group == 1) return copy_block(b.at(piece), panel.at(piece.row, 0), piece.extent);
    pack_words(b.at(piece), piece.extent, kernel.group, panel.at(piece.row / kernel.group, 0));
  });
}

int64_t staged_b_bytes(const MicroKernel& kernel, int64_t depth) {
  return round_up(depth * kStagedColumns * itemsize(kernel.b_dtype), kCacheLine);
}

void pack_b(const MicroKernel& kernel, const LoadedMatrix& b, const Region& region, bool is_along_k,
            std::byte* target, std::byte* staging) {
  const Extent extent = region.extent;
  const Matrix staged = is_along_k ? Matrix{staging, kernel.b_dtype, itemsize(kernel.b_dtype),
                                            staggered_step(extent.rows * itemsize(kernel.b_dtype))}
                                   : Matrix::dense(staging, kernel.b_dtype, kStagedColumns);
  const Extent limit = {extent.rows, is_along_k ? kernel.columns() : kStagedColumns};
  for_each_piece({.extent = extent}, limit, [&](const Region& piece) {
    b.load({region.row, region.column + piece.column, piece.extent}, staged);
    pack_b(kernel, staged, piece.extent,
           target + piece.column / kernel.columns() * panel_bytes(kernel, extent.rows));
  });
}

}  // namespace tenfuse::cpu
