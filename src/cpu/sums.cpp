#include "cpu/sums.hpp"

#include <algorithm>

#include "cpu/kernels/kernels.hpp"

namespace tenfuse::cpu {

constexpr int64_t kTotalBytes = 8;

void start_totals(ReduceOp op, DType dtype, void* totals, int64_t count) {
  const Scalar start = identity(op);
  if (is_floating(dtype)) {
    std::fill_n(static_cast<double*>(totals), count, start.to_double());
  } else {
    std::fill_n(static_cast<int64_t*>(totals), count, start.to_int64());
  }
}

void store_totals(const void* totals, const Matrix& target, int64_t count) {
  const Matrix wide = Matrix::dense(const_cast<void*>(totals), total_type(target.dtype), count);
  constexpr int64_t kPiece = 512;
  alignas(kCacheLine) std::byte buffer[kPiece * kTotalBytes];
  const Matrix computed = Matrix::dense(buffer, compute_type(target.dtype), kPiece);
  for_each_piece({.extent = {1, count}}, {1, kPiece}, [&](const Region& piece) {
    copy_block(wide.at(piece), computed, piece.extent);
    copy_block(computed, target.at(piece), piece.extent);
  });
}

Sums::Sums(const Program& program, std::span<const View> outputs, Extent whole, Extent cell)
    : kinds_(program.outputs()), outputs_(outputs), whole_(whole), cell_(cell) {
  for (int output = 0; output < std::ssize(kinds_); ++output) {
    if (kinds_[output].axis == ReduceAxis::None) continue;
    const auto [cells, length] = totals_extent(output);
    totals_[output] = Scratch(cells, length * kTotalBytes);
    for (int64_t index = 0; index < cells; ++index) {
      start_totals(kinds_[output].op, kinds_[output].dtype, totals_[output][index], length);
    }
  }
}

Extent Sums::totals_extent(int output) const {
  if (kinds_[output].axis == ReduceAxis::Rows)
    return {ceil_div(whole_.rows, cell_.rows), whole_.columns};
  return {ceil_div(whole_.columns, cell_.columns), whole_.rows};
}

void Sums::add(int output, const Matrix& values, const Region& region) const {
  const FoldKernels fold = fold_kernels(kinds_[output].op, values.dtype);
  const Scratch& totals = totals_[output];
  if (kinds_[output].axis == ReduceAxis::Rows) {
    fold.down(values, region.extent, totals[region.row / cell_.rows] + region.column * kTotalBytes);
  } else {
    fold.along(values, region.extent,
               totals[region.column / cell_.columns] + region.row * kTotalBytes);
  }
}

void Sums::finish() const {
  for (int output = 0; output < std::ssize(kinds_); ++output) {
    if (kinds_[output].axis == ReduceAxis::None) continue;
    const auto [cells, length] = totals_extent(output);
    const DType dtype = kinds_[output].dtype;
    const Scratch& totals = totals_[output];
    const FoldKernel add_row = fold_kernels(kinds_[output].op, total_type(dtype)).down;
    for (int64_t index = 1; index < cells; ++index) {
      add_row(Matrix::dense(totals[index], total_type(dtype), length), {1, length}, totals[0]);
    }
    store_totals(totals[0], Matrix::dense(outputs_[output].data(), dtype, length), length);
  }
}

}  // namespace tenfuse::cpu
