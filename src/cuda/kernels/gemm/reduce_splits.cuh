#pragma once

// Ends a GEMM whose K was split: adds the splits in order, and runs the epilogue. Here `a` holds
// the splits, dense and `k_step` elements apart, and `k` is their number.

#include "gemm/epilogue.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    gemm_reduce_splits(const __grid_constant__ Gemm gemm,
                       const __grid_constant__ Program::Scalars scalars) {
  static_assert(kThreads * sizeof(Run<uint64>) <= Tiling::kSharedBytes);
  extern __shared__ __align__(16) char scratch[];
  if (batch_of_block() >= gemm.batch_count) return;
  const Tile tile = tile_of_block(gemm);
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (tile.is_skipped(gemm)) return;

  const auto add_splits = [&](int row, int column) {
    const Accumulator* partial =
        tile.address<Accumulator>(gemm.a(), tile.row + row, tile.column + column);
    const int inside = min(gemm.n - tile.column - column, int64(kRun));
    Array<Accumulator, kRun> sums = {};
#pragma unroll 4
    for (int split = 0; split < int(gemm.k); ++split, partial += gemm.k_step) {
      if constexpr (Problem::A::kCopyBytes == 16) {
        const Run<Accumulator> run = *reinterpret_cast<const Run<Accumulator>*>(partial);
#pragma unroll
        for (int j = 0; j < kRun; ++j) sums[j] += run[j];
      } else {
#pragma unroll
        for (int j = 0; j < kRun; ++j) sums[j] += j < inside ? partial[j] : 0;
      }
    }
    return sums;
  };
  BlockEpilogue(gemm, scalars, tile).run(add_splits, scratch);
}
