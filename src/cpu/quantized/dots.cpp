#include "cpu/quantized/dots.hpp"

#include <algorithm>
#include <optional>
#include <vector>

#include "core/block_layout.hpp"
#include "cpu/grid.hpp"
#include "cpu/interpreter.hpp"
#include "cpu/kernels/blocks.hpp"
#include "cpu/quantized/matrix.hpp"
#include "cpu/thread_pool.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cpu {
namespace {

constexpr int64_t kTileRows = BlockKernels::kDotRows;
constexpr int64_t kSingleBytes = sizeof(float);
// A cell's weights and its activations stay in the second-level cache.
constexpr int64_t kCellWeightBytes = 96 << 10;
constexpr int64_t kCellActivations = 192 << 10;
constexpr int64_t kMostCellWeightRows = 256;
/// Rows of cells whose activations are rounded together.
constexpr int64_t kPanelCells = 8;
/// Each cell keeps totals of its own, so with sums it is this many times as wide.
constexpr int64_t kStripsPerSummedCell = 16;
constexpr double kMultiplyAddsPerCycle = 16;

/// With more rows in float32, it pays to dequantize the weights once, as they are packed.
constexpr int64_t kMostFloatRows = 12;

bool rounds_to_int8(const GemmDesc& desc) {
  return get_allow_int8_activations() &&
         block_kernels(desc.b.storage->blocks()->format).round_to_int8 != nullptr;
}

class BlockDots {
 public:
  explicit BlockDots(const GemmDesc& desc)
      : desc_(desc),
        layout_(layout_of(desc.b.storage->blocks()->format)),
        kernels_(block_kernels(desc.b.storage->blocks()->format)),
        is_int8_(rounds_to_int8(desc)),
        bound_(desc, {desc.a.shape.size() - 2, desc.a.shape.size() - 1}) {
    const int64_t fitting = kCellWeightBytes / (desc.k() / layout_.size * layout_.bytes);
    strip_columns_ = std::clamp(fitting / kChunk * kChunk, kChunk, kMostCellWeightRows);
    cell_ = {std::max<int64_t>(kCellActivations / desc.k() / kTileRows, 1) * kTileRows,
             strip_columns_ * (bound_.program.has_sums ? kStripsPerSummedCell : 1)};
    rows_.resize(std::min(desc.m(), kPanelCells * cell_.rows));
    const int64_t groups = round_up(desc.k(), kInt8Span) / layout_.group;
    activations_ = Scratch(std::ssize(rows_), is_int8_ ? desc.k() + 2 * groups * kSingleBytes
                                                       : desc.k() * kSingleBytes);
    for (int64_t row = 0; row < std::ssize(rows_); ++row) {
      auto* scales = reinterpret_cast<float*>(activations_[row] + desc.k());
      rows_[row] = {reinterpret_cast<float*>(activations_[row]),
                    reinterpret_cast<int8_t*>(activations_[row]), scales, scales + groups};
    }
  }

  void run() {
    std::optional<Sums> sums;
    const Extent whole = {desc_.m(), desc_.n()};
    if (bound_.program.has_sums)
      bound_.sums = &sums.emplace(desc_.program, desc_.outputs, whole, cell_);
    for (int64_t plane = 0; plane < desc_.batch_shape().numel(); ++plane) {
      for_each_piece({.extent = whole}, {std::ssize(rows_), whole.columns},
                     [&](const Region& panel) {
                       prepare_rows(plane, panel);
                       multiply(plane, panel);
                     });
    }
    if (sums) sums->finish();
  }

 private:
  void prepare_rows(int64_t plane, const Region& panel) const {
    const Matrix a = bound_.planes.matrix(desc_.a, plane).at(panel.row, 0);
    const int64_t k = desc_.k(), count = panel.extent.rows;
    const int workers = workers_for(static_cast<double>(count * k), count);
    const Scratch widened(is_int8_ ? workers : 0, k * kSingleBytes);
    parallel_for(count, workers, [&](int64_t row, int worker) {
      const Matrix values =
          Matrix::dense(is_int8_ ? widened[worker] : activations_[row], DType::Float32, k);
      copy_block(a.at(row, 0), values, {1, k});
      if (is_int8_) kernels_.round_to_int8(values.row<float>(0), k, rows_[row]);
    });
  }

  void multiply(int64_t plane, const Region& panel) const {
    const BlockMatrix weights = BlockMatrix::of(desc_.b, bound_.planes, plane).transposed();
    const Grid grid(1, panel.extent, cell_);
    const auto terms = static_cast<double>(panel.extent.rows * panel.extent.columns * desc_.k());
    const int workers = workers_for(terms / kMultiplyAddsPerCycle, grid.size());
    parallel_for(grid.size(), workers, [&](int64_t index, int /*worker*/) {
      alignas(kCacheLine) float sums[kTileRows * kMostCellWeightRows];
      const Matrix strip = Matrix::dense(sums, DType::Float32, strip_columns_);
      Interpreter epilogue(bound_, plane);
      for_each_piece(grid[index].region, {cell_.rows, strip_columns_}, [&](const Region& band) {
        for_each_piece(band, {kTileRows, strip_columns_}, [&](const Region& tile) {
          (is_int8_ ? kernels_.multiply_int8 : kernels_.multiply)[tile.extent.rows - 1](
              {&rows_[tile.row], weights.at(tile.column, 0).data(),
               weights.row_stride / layout_.size * layout_.bytes, tile.extent.columns, desc_.k(),
               strip});
          epilogue.run({panel.row + tile.row, tile.column, tile.extent}, strip);
        });
      });
    });
  }

  const GemmDesc& desc_;
  const BlockLayout& layout_;
  const BlockKernels& kernels_;
  bool is_int8_;
  BoundProgram bound_;
  int64_t strip_columns_;
  Extent cell_;
  Scratch activations_;
  std::vector<Activations> rows_;
};

}  // namespace

bool takes_block_dots(const GemmDesc& desc) {
  if (desc.a.dtype == DType::Float64 || desc.k() <= 1 || desc.b.strides[-2] != 1) return false;
  return rounds_to_int8(desc) || (desc.m() <= kMostFloatRows && !get_batch_invariant());
}

void multiply_by_block_dots(const GemmDesc& desc) { BlockDots(desc).run(); }

}  // namespace tenfuse::cpu
