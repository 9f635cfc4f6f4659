#pragma once

#include "cpu/planes.hpp"

namespace tenfuse::cpu {

/// Two axes of quantized weights, one of which runs along their blocks. Offsets count weights.
struct BlockMatrix {
  QuantFormat format{};
  const std::byte* blocks = nullptr;
  int64_t offset = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  /// A plane of a view whose storage stands for blocks.
  static BlockMatrix of(const View& view, const Planes& planes, int64_t plane);

  BlockMatrix at(int64_t row, int64_t column) const {
    return {format, blocks, offset + row * row_stride + column * column_stride, row_stride,
            column_stride};
  }
  BlockMatrix transposed() const { return {format, blocks, offset, column_stride, row_stride}; }
  /// The block that holds the first weight.
  const std::byte* data() const;
};

/// `target` is floating, and dense along the axis on which `source` has its blocks.
void dequantize_block(const BlockMatrix& source, const Matrix& target, Extent extent);

}  // namespace tenfuse::cpu
