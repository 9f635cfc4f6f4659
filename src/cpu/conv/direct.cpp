// Convolution in narrow groups. Output channels lie along the vectors, so a tap is one multiply-add
// of a packed input row and a row of weights, whatever the groups' size.

#include <algorithm>
#include <cstring>

#include "cpu/conv/packed_rows.hpp"
#include "cpu/interpreter.hpp"
#include "cpu/kernels/kernels.hpp"
#include "cpu/operations.hpp"
#include "cpu/thread_pool.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cpu {
namespace {

/// Wider groups fill a GEMM's tiles.
constexpr int64_t kMostWeightsPerTap = 256;
/// The order of the weights' gradient's sums follows from its tasks, so it always has the most.
constexpr int64_t kMostConvTasks = 64;
constexpr int64_t kConvTasksEach = 4;
constexpr Planes kRowPlanes = {.row_axis = 2, .column_axis = 3};

/// Several float32 matrices of [terms, outputs], which start as zeros.
class PackedFilters {
 public:
  PackedFilters(const ConvTiling& tiling, int64_t count)
      : step_(staggered_step(tiling.outputs * int64_t{sizeof(float)})),
        memory_(count, tiling.terms * step_) {
    std::memset(memory_[0], 0, count * tiling.terms * step_);
  }

  Matrix operator[](int64_t index) const {
    return {memory_[index], DType::Float32, step_, sizeof(float)};
  }

  /// Calls `visit(given, packed, extent)` for matrices that cover `filters` and the first of these.
  template <class Visit>
  void for_each_part(const View& filters, const Visit& visit) const {
    const Shape& shape = filters.shape;
    const Planes planes = {.row_axis = 4, .column_axis = 0};
    const int64_t taps = shape[2] * shape[3];
    for (int64_t plane = 0; plane < planes.count(shape); ++plane) {
      Matrix packed = (*this)[0].at(plane % taps * shape[4], plane / taps);
      packed.column_step *= shape[1];
      visit(planes.matrix(filters, plane), packed, planes.extent(shape));
    }
  }

 private:
  int64_t step_;
  Scratch memory_;
};

struct StripBuffers {
  PackedRows rows;
  /// The sums, or their gradient.
  Matrix sums;

  StripBuffers(const ConvTiling& tiling, Arena& arena)
      : rows(tiling, arena),
        sums(arena.take_matrix(DType::Float32, {tiling.strip_pixels, tiling.block_outputs})) {}
};

/// Calls `visit(task, strip, buffers)` on the pool's threads, with the strip's rows packed.
template <class Visit>
void for_each_strip(const ConvTiling& tiling, const Visit& visit) {
  const int workers = workers_for(tiling.cycles(), tiling.tasks());
  const int64_t bytes = arena_bytes<StripBuffers>(tiling);
  const Scratch scratch(workers, bytes);
  parallel_for(tiling.tasks(), workers, [&](int64_t task, int worker) {
    // What lay in the lanes past the last output might be subnormal, and slow.
    if (tiling.outputs % kChunk != 0) std::memset(scratch[worker], 0, bytes);
    Arena arena(scratch[worker]);
    StripBuffers buffers(tiling, arena);
    tiling.for_each_strip(task, [&](const Strip& strip) {
      buffers.rows.move_to(strip);
      visit(task, strip, buffers);
    });
  });
}

}  // namespace

bool has_direct_conv(DType dtype, const Shape& filters) {
  return (dtype == DType::Float32 || dtype == DType::Float16 || dtype == DType::BFloat16) &&
         filters.numel() > 0 && filters[0] > 1 && filters[1] * filters[4] <= kMostWeightsPerTap;
}

void direct_conv(const DirectConvDesc& desc) {
  const ConvTiling tiling(desc.images, desc.filters.shape, desc.rows, desc.columns,
                          desc.outputs[0].shape,
                          std::min(kConvTasksEach * get_num_threads(), kMostConvTasks));
  const PackedFilters filters(tiling, 1);
  filters.for_each_part(desc.filters, copy_block);
  const BoundProgram epilogue(desc, kRowPlanes);
  const View& result = desc.outputs[0];
  const bool can_store_sums =
      epilogue.program.stores_bare_accumulator() && result.strides[kRowPlanes.column_axis] == 1;
  for_each_strip(tiling, [&](int64_t /*task*/, const Strip& strip, const StripBuffers& buffers) {
    const Region& region = strip.region;
    const int64_t plane = strip.image * tiling.height + strip.row;
    const bool is_bare = can_store_sums && region.extent.columns % kChunk == 0;
    const Matrix sums = is_bare ? kRowPlanes.matrix(result, plane).at(region) : buffers.sums;
    for (int64_t output = 0; output < region.extent.columns; output += kChunk) {
      tiling.kernels.fprop(buffers.rows.terms(output), filters[0].at(0, region.column + output),
                           region.extent.rows, sums.at(0, output));
    }
    if (!is_bare) Interpreter(epilogue, plane).run(region, sums);
  });
}

void direct_conv_wgrad(const DirectConvWgradDesc& desc) {
  const ConvTiling tiling(desc.images, desc.d_filters.shape, desc.rows, desc.columns,
                          desc.grad.shape, kMostConvTasks);
  const PackedFilters sums(tiling, tiling.splits);
  for_each_strip(tiling, [&](int64_t task, const Strip& strip, const StripBuffers& buffers) {
    const Region& region = strip.region;
    const Matrix grads = kRowPlanes.matrix(desc.grad, strip.image * tiling.height + strip.row);
    copy_block(grads.at(region), buffers.sums, region.extent);
    const Matrix d_weights = sums[tiling.split_of(task)].at(0, region.column);
    for (int64_t output = 0; output < region.extent.columns; output += kChunk) {
      tiling.kernels.wgrad(buffers.rows.terms(output), buffers.sums.at(0, output),
                           region.extent.rows, d_weights.at(0, output));
    }
  });
  for (int64_t term = 0; term < tiling.terms; ++term) {
    auto* total = sums[0].row<float>(term);
    for (int64_t split = 1; split < tiling.splits; ++split) {
      const float* part = sums[split].row<float>(term);
      for (int64_t output = 0; output < tiling.outputs; ++output) total[output] += part[output];
    }
  }
  sums.for_each_part(desc.d_filters, [](const Matrix& given, const Matrix& packed, Extent extent) {
    copy_block(packed, given, extent);
  });
}

}  // namespace tenfuse::cpu
