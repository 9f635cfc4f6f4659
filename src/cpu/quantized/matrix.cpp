#include "cpu/quantized/matrix.hpp"

#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "core/block_layout.hpp"
#include "cpu/kernels/blocks.hpp"
#include "cpu/operations.hpp"
#include "cpu/thread_pool.hpp"

namespace tenfuse::cpu {
namespace {

constexpr int64_t kStagedWeights = 1024;
constexpr int64_t kTaskWeights = 1 << 16;

/// For a run that cuts a block, or a dtype other than float32.
void dequantize_staged(BlockMatrix source, Matrix target, int64_t count) {
  const BlockLayout& layout = layout_of(source.format);
  alignas(64) float values[kStagedWeights];
  while (count > 0) {
    const int64_t skipped = source.offset % layout.size;
    const int64_t taken = std::min(count, kStagedWeights - skipped);
    block_kernels(source.format)
        .dequantize(source.data(), ceil_div(skipped + taken, layout.size), values);
    copy_block(Matrix::dense(values + skipped, DType::Float32, taken), target, {1, taken});
    source = source.at(0, taken);
    target = target.at(0, taken);
    count -= taken;
  }
}

}  // namespace

BlockMatrix BlockMatrix::of(const View& view, const Planes& planes, int64_t plane) {
  const Blocks& blocks = *view.storage->blocks();
  return {blocks.format, static_cast<std::byte*>(blocks.storage->handle()) + blocks.byte_offset,
          view.byte_offset / itemsize(view.dtype) + planes.offset(view, plane),
          planes.row_stride(view), view.strides[planes.column_axis]};
}

const std::byte* BlockMatrix::data() const {
  const BlockLayout& layout = layout_of(format);
  return blocks + (offset >> std::countr_zero(static_cast<unsigned>(layout.size))) * layout.bytes;
}

void dequantize_block(const BlockMatrix& source, const Matrix& target, Extent extent) {
  if (source.column_stride != 1 && source.row_stride == 1)
    return dequantize_block(source.transposed(), target.transposed(), extent.transposed());
  const int64_t size = layout_of(source.format).size;
  const bool is_direct =
      target.dtype == DType::Float32 && source.offset % size == 0 && extent.columns % size == 0;
  const auto dequantize = block_kernels(source.format).dequantize;
  const int64_t count = extent.columns / size;
  for (int64_t row = 0; row < extent.rows; ++row) {
    if (is_direct) {
      dequantize(source.at(row, 0).data(), count, target.row<float>(row));
    } else {
      dequantize_staged(source.at(row, 0), target.at(row, 0), extent.columns);
    }
  }
}

void dequantize(const BlocksDesc& desc) {
  const int64_t weights = desc.values.shape.numel(), tasks = ceil_div(weights, kTaskWeights);
  const BlockMatrix source = {desc.format, desc.blocks.data(), 0, 0, 1};
  const Matrix target = Matrix::dense(desc.values.data(), desc.values.dtype, weights);
  parallel_for(tasks, workers_for(0.3 * static_cast<double>(weights), tasks),
               [&](int64_t task, int /*worker*/) {
                 const int64_t first = task * kTaskWeights;
                 dequantize_block(source.at(0, first), target.at(0, first),
                                  {1, std::min(kTaskWeights, weights - first)});
               });
}

}  // namespace tenfuse::cpu
