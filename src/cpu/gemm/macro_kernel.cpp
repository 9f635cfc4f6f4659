#include "cpu/gemm/macro_kernel.hpp"

#include <algorithm>

#include "cpu/gemm/packing.hpp"

namespace tenfuse::cpu {
namespace {

/// The parts of a thread's scratch memory, in bytes.
struct ScratchSizes {
  int64_t b, a, strip, partial_sums, staged_b;

  ScratchSizes(const Method& method, const Blocking& blocking) {
    const MicroKernel& kernel = *method.kernel;
    const int64_t sum_bytes = itemsize(compute_type(method.problem.dtype));
    const int64_t columns = std::min(method.block_columns, blocking.cell.columns);
    const int64_t a_rows = keeps_packed_a(method, blocking) ? blocking.block_rows : kernel.rows;
    const int64_t panels = blocking.keeps_b ? blocking.cell.columns / kernel.columns() *
                                                  (method.split_depth / method.depth)
                                            : columns / kernel.columns();
    b = round_up(panels * panel_bytes(kernel, method.depth), kCacheLine);
    a = a_rows * packed_row_bytes(kernel, method.depth);
    strip = round_up(blocking.strip.rows * blocking.strip.columns * sum_bytes, kCacheLine);
    partial_sums = method.split_depth > method.depth
                       ? blocking.block_rows * blocking.cell.columns * sum_bytes
                       : 0;
    staged_b = method.problem.b_is_loaded ? staged_b_bytes(kernel, method.depth) : 0;
  }

  /// Otherwise a panel of A is packed, if at all, just before its only use.
  static bool keeps_packed_a(const Method& method, const Blocking& blocking) {
    return !method.problem.a_along_k || blocking.cell.columns > method.block_columns;
  }
};

bool is_multiple(int64_t value, int64_t power_of_two) { return (value & (power_of_two - 1)) == 0; }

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

int64_t MacroKernel::scratch_bytes(const Method& method, const Blocking& blocking) {
  const ScratchSizes sizes(method, blocking);
  return sizes.b + sizes.a + sizes.strip + sizes.partial_sums + sizes.staged_b;
}

MacroKernel::MacroKernel(const Method& method, const Blocking& blocking, const Operands& operands,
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
  staged_b_ = strip_.data + sizes.strip;
  partial_sums_ = staged_b_ + sizes.staged_b;
  partial_step_ = kernel_.columns() * strip_.column_step;

  if (kernel_.enter != nullptr) kernel_.enter();
}

MacroKernel::~MacroKernel() {
  if (kernel_.leave != nullptr) kernel_.leave();
}

void MacroKernel::run(const Region& cell, int64_t split) {
  begin_ = split * method_.split_depth;
  const int64_t end = std::min(begin_ + method_.split_depth, method_.problem.k);
  for_each_piece(cell, {blocking_.block_rows, cell.extent.columns}, [&](const Region& rows) {
    first_k_ = begin_;
    next_panels_ = packed_b_;
    do {
      depth_ = std::min(method_.depth, end - first_k_);
      is_first_ = first_k_ == begin_;
      is_last_ = first_k_ + depth_ == end;
      tile_.depth = words_of(kernel_, depth_);
      next_partial_ = partial_sums_;
      for_each_piece(rows, {rows.extent.rows, method_.block_columns},
                     [&](const Region& block) { multiply_block(block, rows); });
      first_k_ += depth_;
    } while (!is_last_);
  });
}

void MacroKernel::multiply_block(const Region& block, const Region& cell) {
  const Panels panels = panels_of_b(block);
  tile_.b_step = panels.row_step;
  panel_step_ = panels.panel_step;
  plan_prefetch(block, cell);
  for_each_piece(block, {blocking_.strip.rows, block.extent.columns}, [&](const Region& band) {
    for_each_piece(band, {kernel_.rows, band.extent.columns}, [&](const Region& panel) {
      aim_at_a(panel, cell);
      tile_.b = panels.data;
      const bool ends_band = panel.row + panel.extent.rows == band.row + band.extent.rows;
      for_each_piece(panel, {kernel_.rows, blocking_.strip.columns}, [&](const Region& tiles) {
        const Region strip = {band.row, tiles.column, {band.extent.rows, tiles.extent.columns}};
        multiply_tiles(tiles, strip);
        if (is_last_ && ends_band) finish_strip(strip);
      });
    });
  });
}

MacroKernel::Panels MacroKernel::panels_of_b(const Region& block) {
  const int64_t bytes = panel_bytes(kernel_, depth_);
  if (operands_.packed_b != nullptr) {
    const int64_t offset =
        whole_b_offset(method_, first_k_) + block.column / kernel_.columns() * bytes;
    return {operands_.packed_b + offset, bytes, panel_line_bytes(kernel_, depth_)};
  }
  // Rows with unused vectors between them would crowd into a part of the caches' sets.
  MicroKernel packing = kernel_;
  packing.vectors = std::min(kernel_.vectors, ceil_div(block.extent.columns, kernel_.lanes));
  const int64_t row_bytes = panel_line_bytes(packing, depth_);
  std::byte* const panels = next_panels_;
  if (blocking_.keeps_b) next_panels_ += ceil_div(block.extent.columns, kernel_.columns()) * bytes;
  if (operands_.has_b) return {panels, bytes, row_bytes};
  if (method_.problem.b_is_loaded) {
    pack_b(packing, operands_.loaded, {first_k_, block.column, {depth_, block.extent.columns}},
           method_.problem.b_along_k, panels, staged_b_);
    return {panels, bytes, row_bytes};
  }
  const Matrix b = operands_.b.at(first_k_, block.column);
  if (method_.route == Route::Streamed && b.dtype == kernel_.b_dtype && kernel_.group == 1 &&
      b.has_dense_rows() && block.extent.columns % kernel_.lanes == 0) {
    return {b.data, kernel_.columns() * b.column_step, b.row_step};
  }
  if (depth_ > 0) pack_b(packing, b, {depth_, block.extent.columns}, panels);
  return {panels, bytes, row_bytes};
}

/// Packs a panel of A if that is due, and aims the kernel at it, and its prefetch at the next.
void MacroKernel::aim_at_a(const Region& panel, const Region& cell) {
  const Matrix source = operands_.a.at(panel.row, first_k_);
  const bool keeps = ScratchSizes::keeps_packed_a(method_, blocking_);
  const bool is_new = panel.column == cell.column && depth_ > 0;
  const Matrix packed = packed_a_.at(keeps ? panel.row - cell.row : 0, 0);
  const bool is_ragged = tile_.depth * kernel_.group != depth_;
  const bool is_in_place = method_.a_in_place && is_multiple(panel.extent.rows, kernel_.granule) &&
                           (!is_ragged || kernel_.granule > 1 || kernel_.reads_half_words);
  tile_.a_end = nullptr;
  tile_.ends_in_half_word = is_in_place && is_ragged;
  if (is_in_place) {
    if (is_ragged && kernel_.granule > 1) {
      const int64_t whole = (tile_.depth - kernel_.granule) * kernel_.group;
      if (is_new) pack_a(kernel_, source.at(0, whole), {panel.extent.rows, depth_ - whole}, packed);
      tile_.a_end = packed.data;
      tile_.a_end_step = packed.row_step;
    }
  } else if (is_new && method_.problem.a_is_loaded) {
    pack_a(kernel_, operands_.loaded, {panel.row, first_k_, {panel.extent.rows, depth_}}, packed);
  } else if (is_new && method_.problem.a_along_k) {
    pack_a(kernel_, source, {panel.extent.rows, depth_}, packed);
  } else if (is_new && panel.row == cell.row) {
    pack_a(kernel_, source, {cell.extent.rows, depth_}, packed);
  }
  const Matrix& rows = is_in_place ? source : packed;
  tile_.a = rows.data;
  tile_.a_step = rows.row_step;

  const bool fetches_source = is_new && method_.problem.a_along_k && !method_.problem.a_is_loaded;
  const bool has_more = panel.row + kernel_.rows < cell.row + cell.extent.rows;
  coming_a_ = Coming::of(
      fetches_source ? next_panel_of_a(panel, cell) : rows.at(has_more ? kernel_.rows : 0, 0),
      kernel_.rows);
}

/// Where this thread is likely to read A next.
Matrix MacroKernel::next_panel_of_a(const Region& panel, const Region& cell) const {
  const int64_t below = panel.row + panel.extent.rows;
  if (below < cell.row + cell.extent.rows) return operands_.a.at(below, first_k_);
  if (!is_last_) return operands_.a.at(cell.row, first_k_ + depth_);
  const bool goes_down = blocking_.keeps_b && below < method_.problem.m;
  return goes_down ? operands_.a.at(below, begin_) : operands_.a.at(panel.row, first_k_);
}

/// Finds the next block of B, and has the tiles of a narrow block fetch more rows each.
void MacroKernel::plan_prefetch(const Region& block, const Region& cell) {
  const int64_t end = cell.column + cell.extent.columns;
  const bool ends_row = block.column + block.extent.columns == end;
  coming_b_ = {};
  if (blocking_.fetches_b && operands_.packed_b == nullptr && !operands_.has_b &&
      !(ends_row && is_last_)) {
    const int64_t column = ends_row ? cell.column : block.column + block.extent.columns;
    coming_b_ = Coming::of(operands_.b.at(first_k_ + (ends_row ? depth_ : 0), column).transposed(),
                           std::min(method_.block_columns, end - column));
  }
  const int64_t panels = ceil_div(block.extent.rows, kernel_.rows);
  const int64_t tiles = ceil_div(block.extent.columns, kernel_.columns());
  const int64_t wanted = ceil_div(kernel_.rows + ceil_div(coming_b_.count, panels), tiles);
  tile_.extra_rows = std::clamp<int64_t>(wanted - kernel_.fetched_rows, 0, kernel_.most_extra_rows);
  spare_tiles_ = panels * (tiles - ceil_div(kernel_.rows, kernel_.fetched_rows + tile_.extra_rows));
}

/// A panel's first tiles fetch the next of A, and the others, late in a block, the next block of B.
/// Each row is fetched once: doing so again evicts rows of A that share a cache set with it.
void MacroKernel::aim_prefetch() {
  const int64_t rows = kernel_.fetched_rows + tile_.extra_rows;
  const bool is_turn_of_b =
      coming_a_.count <= 0 && coming_b_.count > 0 && --spare_tiles_ * rows <= 2 * coming_b_.count;
  Coming& coming = is_turn_of_b ? coming_b_ : coming_a_;
  if (coming.count <= 0) {
    tile_.ahead_step = tile_.ahead_advance = 0;
    return;
  }
  tile_.ahead = coming.data;
  tile_.ahead_step = coming.row_step;
  tile_.ahead_advance = kWordsPerFetch * kernel_.group * coming.column_step;
  coming.data += rows * coming.row_step;
  coming.count -= rows;
}

void MacroKernel::multiply_tiles(const Region& tiles, const Region& strip) {
  const int64_t width = kernel_.columns();
  const auto [rows, all_columns] = tiles.extent;
  const TileKernel widest = kernel_.tile_kernel(rows, width);
  for (int64_t column = 0; column < all_columns; column += width, tile_.b += panel_step_) {
    const int64_t columns = std::min(width, all_columns - column);
    const TileKernel multiply = columns == width ? widest : kernel_.tile_kernel(rows, columns);
    aim_prefetch();
    tile_.partial = is_first_ ? nullptr : next_partial_;
    if (is_last_) {
      finish_tile(multiply, {tiles.row, tiles.column + column, {rows, columns}}, strip);
    } else {
      tile_.result = next_partial_;
      tile_.result_step = partial_step_;
      multiply(tile_);
    }
    if (!is_first_ || !is_last_) next_partial_ += kernel_.rows * partial_step_;
  }
}

void MacroKernel::finish_strip(const Region& strip) const {
  if (operands_.epilogue == nullptr) return;
  if (method_.swapped) return operands_.epilogue->run(strip.transposed(), strip_.transposed());
  operands_.epilogue->run(strip, strip_);
}

void MacroKernel::finish_tile(TileKernel multiply, const Region& tile, const Region& strip) {
  const bool is_bare = operands_.epilogue == nullptr;
  const bool is_whole = is_multiple(tile.extent.rows, kernel_.granule) &&
                        is_multiple(tile.extent.columns, kernel_.lanes);
  const Matrix target = is_bare && is_whole
                            ? operands_.result.at(tile)
                            : strip_.at(tile.row - strip.row, tile.column - strip.column);
  if (is_bare) prefetch_block(operands_.result.at(tile), tile.extent);
  if (!is_bare && !method_.swapped) operands_.epilogue->prefetch(tile);
  tile_.result = target.data;
  tile_.result_step = target.row_step;
  multiply(tile_);
  if (is_bare && !is_whole) copy_block(target, operands_.result.at(tile), tile.extent);
}

}  // namespace tenfuse::cpu
