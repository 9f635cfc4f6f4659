#include "cpu/matrix.hpp"

#include "cpu/kernels/kernels.hpp"

namespace tenfuse::cpu {
namespace {

constexpr int64_t kStagedElements = 1024;

/// Rows that follow one another on both sides are taken as one, so that short ones fill vectors.
void convert_rows(ElementwiseKernel convert, const Matrix& source, const Matrix& target,
                  Extent extent) {
  const bool are_joined = source.row_step == extent.columns * source.column_step &&
                          target.row_step == extent.columns * target.column_step;
  convert(target, {&source}, are_joined ? Extent{1, extent.rows * extent.columns} : extent);
}

/// Conversions work on dense rows, so a side that has none goes through a small buffer.
void convert_through_buffers(ElementwiseKernel convert, const Matrix& source, const Matrix& target,
                             Extent extent) {
  alignas(64) std::byte buffers[2][kStagedElements * sizeof(double)];
  const int64_t width =
      std::min(extent.columns, kStagedElements / std::min<int64_t>(extent.rows, 16));
  const int64_t height = kStagedElements / width;
  const Extent limit = {height > 8 ? height / 8 * 8 : height, width};
  for_each_piece({.extent = extent}, limit, [&](const Region& piece) {
    Matrix from = source.at(piece);
    if (!source.has_dense_rows()) {
      from = Matrix::dense(buffers[0], source.dtype, width);
      movement_kernels().copy(source.at(piece), from, piece.extent);
    }
    const Matrix to =
        target.has_dense_rows() ? target.at(piece) : Matrix::dense(buffers[1], target.dtype, width);
    convert_rows(convert, from, to, piece.extent);
    if (!target.has_dense_rows()) movement_kernels().copy(to, target.at(piece), piece.extent);
  });
}

}  // namespace

void copy_block(const Matrix& source, const Matrix& target, Extent extent) {
  if (source.dtype == target.dtype) return movement_kernels().copy(source, target, extent);
  const bool along_columns =
      extent.columns == 1 || (source.has_dense_columns() && !source.has_dense_rows());
  const Matrix from = along_columns ? source.transposed() : source;
  const Matrix to = along_columns ? target.transposed() : target;
  if (along_columns) extent = extent.transposed();

  const ElementwiseKernel convert = conversion_kernel(from.dtype, to.dtype);
  if (from.has_dense_rows() && to.has_dense_rows()) return convert_rows(convert, from, to, extent);
  convert_through_buffers(convert, from, to, extent);
}

}  // namespace tenfuse::cpu
