#include "cpu/gemm/cell_product.hpp"

#include <algorithm>

#include "cpu/gemm/packing.hpp"

namespace tenfuse::cpu {
namespace {

/// The parts of a thread's scratch memory, in bytes.
struct ScratchSizes {
  int64_t b, a, strip, partial_sums;

  ScratchSizes(const Method& method, const Blocking& blocking) {
    const MicroKernel& kernel = *method.kernel;
    const int64_t sum_bytes = itemsize(compute_type(method.problem.dtype));
    const int64_t columns = std::min(method.block_columns, blocking.cell.columns);
    const int64_t a_rows =
        keeps_packed_a(method, blocking) ? blocking.block_rows : blocking.strip.rows;
    b = round_up(columns / kernel.columns() * panel_bytes(kernel, method.depth), kCacheLine);
    a = a_rows * packed_row_bytes(kernel, method.depth);
    strip = round_up(blocking.strip.rows * blocking.strip.columns * sum_bytes, kCacheLine);
    partial_sums = method.part_depth > method.depth
                       ? blocking.block_rows * blocking.cell.columns * sum_bytes
                       : 0;
  }

  /// Otherwise each strip of A is packed just before its only use.
  static bool keeps_packed_a(const Method& method, const Blocking& blocking) {
    return !method.problem.a_along_k || blocking.cell.columns > method.block_columns;
  }
};

/// Where the panels of the block of k from `first_k` start in a packed B.
int64_t whole_b_offset(const Method& method, int64_t first_k) {
  return first_k / method.depth * ceil_div(method.problem.n, method.kernel->columns()) *
         panel_bytes(*method.kernel, method.depth);
}

}  // namespace

int64_t whole_b_bytes(const Method& method) {
  return whole_b_offset(method, round_up(method.problem.k, method.depth));
}

void pack_whole_b(const Method& method, const Matrix& b, std::byte* target) {
  const Extent whole = {method.problem.k, method.problem.n};
  for_each_piece({.extent = whole}, {method.depth, whole.columns}, [&](const Region& block) {
    pack_b(*method.kernel, b.at(block), block.extent, target + whole_b_offset(method, block.row));
  });
}

int64_t CellProduct::scratch_bytes(const Method& method, const Blocking& blocking) {
  const ScratchSizes sizes(method, blocking);
  return sizes.b + sizes.a + sizes.strip + sizes.partial_sums;
}

CellProduct::CellProduct(const Method& method, const Blocking& blocking, const Operands& operands,
                         std::byte* scratch)
    : method_(method),
      blocking_(blocking),
      kernel_(*method.kernel),
      operands_(operands),
      packed_b_(scratch) {
  const ScratchSizes sizes(method, blocking);
  packed_a_ = {packed_b_ + sizes.b, kernel_.a_dtype, packed_row_bytes(kernel_, method.depth),
               itemsize(kernel_.a_dtype)};
  strip_ = Matrix::dense(packed_a_.data + sizes.a, compute_type(method.problem.dtype),
                         blocking.strip.columns);
  partial_sums_ = strip_.data + sizes.strip;
  tile_.partial_step = kernel_.columns() * strip_.column_step;
  if (kernel_.enter != nullptr) kernel_.enter();
}

CellProduct::~CellProduct() {
  if (kernel_.leave != nullptr) kernel_.leave();
}

void CellProduct::run(const Region& cell, int64_t part) {
  const int64_t begin = part * method_.part_depth;
  const int64_t end = std::min(begin + method_.part_depth, method_.problem.k);
  for_each_piece(cell, {blocking_.block_rows, cell.extent.columns}, [&](const Region& rows) {
    first_k_ = begin;
    do {
      depth_ = std::min(method_.depth, end - first_k_);
      is_first_ = first_k_ == begin;
      is_last_ = first_k_ + depth_ == end;
      tile_.depth = words_of(kernel_, depth_);
      next_partial_ = partial_sums_;
      for_each_piece(rows, {rows.extent.rows, method_.block_columns},
                     [&](const Region& block) { multiply_block(block, rows); });
      first_k_ += depth_;
    } while (!is_last_);
  });
}

void CellProduct::multiply_block(const Region& block, const Region& cell) {
  const Panels panels = panels_of_b(block);
  for_each_piece(block, {blocking_.strip.rows, block.extent.columns}, [&](const Region& rows) {
    const Matrix a = rows_of_a(rows, cell);
    Panels b = panels;
    for_each_piece(rows, blocking_.strip, [&](const Region& strip) {
      multiply_strip(strip, a, b);
      b.data += blocking_.strip.columns / kernel_.columns() * b.panel_step;
    });
  });
}

CellProduct::Panels CellProduct::panels_of_b(const Region& block) {
  const int64_t bytes = panel_bytes(kernel_, depth_);
  const int64_t row_bytes = kernel_.columns() * kernel_.group * itemsize(kernel_.b_dtype);
  if (operands_.packed_b != nullptr) {
    const int64_t offset =
        whole_b_offset(method_, first_k_) + block.column / kernel_.columns() * bytes;
    return {operands_.packed_b + offset, bytes, row_bytes};
  }
  const Matrix b = operands_.b.at(first_k_, block.column);
  if (method_.route == Route::Streamed && b.dtype == kernel_.b_dtype && kernel_.group == 1 &&
      b.has_dense_rows() && block.extent.columns % kernel_.lanes == 0) {
    return {b.data, row_bytes, b.row_step};
  }
  if (depth_ > 0) pack_b(kernel_, b, {depth_, block.extent.columns}, packed_b_);
  return {packed_b_, bytes, row_bytes};
}

/// Packs the strip's rows if that is due, and aims the kernel's prefetch at the rows that follow.
Matrix CellProduct::rows_of_a(const Region& strip, const Region& cell) {
  const Matrix source = operands_.a.at(strip.row, first_k_);
  const bool keeps = ScratchSizes::keeps_packed_a(method_, blocking_);
  const bool is_new = strip.column == cell.column;
  Matrix rows = keeps ? packed_a_.at(strip.row - cell.row, 0) : packed_a_;
  if (method_.a_in_place && strip.extent.rows % kernel_.granule == 0 &&
      tile_.depth * kernel_.group == depth_) {
    rows = source;
  } else if (is_new && depth_ > 0 && method_.problem.a_along_k) {
    pack_a(kernel_, source, {strip.extent.rows, depth_}, rows);
  } else if (is_new && depth_ > 0 && strip.row == cell.row) {
    pack_a(kernel_, source, {cell.extent.rows, depth_}, rows);
  }
  const Matrix& coming = is_new && method_.problem.a_along_k ? source : rows;
  const int64_t distance = rows.data == source.data ? kernel_.rows : strip.extent.rows;
  const bool has_more = strip.row + distance < cell.row + cell.extent.rows;
  tile_.ahead = coming.at(has_more ? distance : 0, 0).data;
  tile_.ahead_step = coming.row_step;
  tile_.ahead_advance = kWordsPerFetch * kernel_.group * coming.column_step;
  return rows;
}

void CellProduct::multiply_strip(const Region& strip, const Matrix& a, const Panels& b) {
  const std::byte* ahead = tile_.ahead;
  const int64_t width = kernel_.columns();
  tile_.a_step = a.row_step;
  tile_.b_step = b.row_step;
  for (int64_t row = 0; row < strip.extent.rows; row += kernel_.rows) {
    const int64_t rows = std::min(kernel_.rows, strip.extent.rows - row);
    const TileKernel* of_height =
        kernel_.tiles + (ceil_div(rows, kernel_.granule) - 1) * kernel_.vectors;
    tile_.a = a.row<std::byte>(row);
    tile_.ahead = ahead + row * tile_.ahead_step;
    tile_.b = b.data;
    for (int64_t column = 0; column < strip.extent.columns;
         column += width, tile_.b += b.panel_step) {
      const int64_t columns = std::min(width, strip.extent.columns - column);
      const TileKernel multiply =
          of_height[(columns == width ? kernel_.vectors : ceil_div(columns, kernel_.lanes)) - 1];
      tile_.partial = is_first_ ? nullptr : next_partial_;
      if (is_last_) {
        finish_tile(multiply, {strip.row + row, strip.column + column, {rows, columns}}, strip);
      } else {
        tile_.result = next_partial_;
        tile_.result_step = tile_.partial_step;
        multiply(tile_);
      }
      if (!is_first_ || !is_last_) next_partial_ += kernel_.rows * tile_.partial_step;
    }
  }
  tile_.ahead = ahead;
  if (!is_last_ || operands_.epilogue == nullptr) return;
  if (method_.swapped) return operands_.epilogue->run(strip.transposed(), strip_.transposed());
  operands_.epilogue->run(strip, strip_);
}

void CellProduct::finish_tile(TileKernel multiply, const Region& tile, const Region& strip) {
  const bool is_bare = operands_.epilogue == nullptr;
  // Both are powers of two.
  const bool is_whole = (tile.extent.rows & (kernel_.granule - 1)) == 0 &&
                        (tile.extent.columns & (kernel_.lanes - 1)) == 0;
  const Matrix target = is_bare && is_whole
                            ? operands_.result.at(tile)
                            : strip_.at(tile.row - strip.row, tile.column - strip.column);
  if (!is_bare && !method_.swapped) operands_.epilogue->prefetch(tile);
  tile_.result = target.data;
  tile_.result_step = target.row_step;
  multiply(tile_);
  if (is_bare && !is_whole) copy_block(target, operands_.result.at(tile), tile.extent);
}

}  // namespace tenfuse::cpu
