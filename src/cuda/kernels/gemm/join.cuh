#pragma once

// Ends a product whose K was split: adds the parts in order, and runs the epilogue. Here `a` holds
// the parts, dense and `k_step` elements apart, and `k` is their number.

#include "gemm/epilogue.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    gemm_join(const __grid_constant__ Gemm gemm, const __grid_constant__ Program::Scalars scalars) {
  static_assert(kThreads * sizeof(Run<uint64>) <= Tiling::kSharedBytes);
  extern __shared__ __align__(16) char scratch[];
  if (batch_of_block() >= gemm.batch_count) return;
  const Tile tile = tile_of_block(gemm);
  let_next_kernel_start();
  wait_for_earlier_kernels();

  const auto add_parts = [&](int row, int column) {
    const Accumulator* part =
        tile.address<Accumulator>(gemm.a(), tile.row + row, tile.column + column);
    const int inside = min(gemm.n - tile.column - column, int64(kRun));
    Array<Accumulator, kRun> sums = {};
#pragma unroll 4
    for (int split = 0; split < int(gemm.k); ++split, part += gemm.k_step) {
      if constexpr (Problem::A::kCopyBytes == 16) {
        const Run<Accumulator> run = *reinterpret_cast<const Run<Accumulator>*>(part);
#pragma unroll
        for (int j = 0; j < kRun; ++j) sums[j] += run[j];
      } else {
#pragma unroll
        for (int j = 0; j < kRun; ++j) sums[j] += j < inside ? part[j] : 0;
      }
    }
    return sums;
  };
  BlockEpilogue(gemm, scalars, tile).run(add_parts, scratch);
}
