#pragma once

// The streaming kernel's main loop on `mma.sync` or FMA, in which all threads copy both operands.
// Warps that have no chunk of K only copy.

#include "gemm/streaming_cores.cuh"

using WeightPanel = Conditional<kSame<Format, Dense> && Problem::B::kCopyBytes == 16,
                                DensePanel<kLines>, BlockPanel<Format>>;

struct RowMap {};

union Shared {
  struct {
    RowPanel rows[Tiling::kStages];
    WeightPanel weights[Tiling::kStages];
  } stages;
  SharedSums sums[kChunks];
};

__forceinline__ Lines lines_of_a(const Gemm& gemm, const Tile& tile) {
  return {
      reinterpret_cast<const char*>(tile.address<Element>(gemm.a(), tile.row, tile.k_begin(gemm))),
      gemm.a().matrix.row_stride * int64(sizeof(Element)),
      int(min(tile.row_end(gemm) - tile.row, int64(Tiling::kRows))),
      RowPanel::bytes_of(tile.k_count(gemm))};
}

__forceinline__ void stream(const Gemm& gemm, const Tile& tile, const RowMap&, const Weights& b,
                            Shared& shared) {
  constexpr int kRowBytes = RowPanel::bytes_of(Tiling::kDepth);
  constexpr int kWeightBytes = WeightPanel::bytes_of(Tiling::kDepth);
  const Lines a = lines_of_a(gemm, tile);
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  const int first_line = warp % Tiling::kWarpsAcross * 16;
  const int chunk = Tiling::kWarpsDown == 1 ? 0 : warp / Tiling::kWarpsAcross;
  const bool multiplies = Tiling::kWarpsDown == kChunks || chunk < kChunks;
  const int steps = ceil_div(a.length, kRowBytes);

  const auto load = [&](int step) {
    if (step < steps) {
      const int stage = uint32(step) % Tiling::kStages;
#pragma unroll
      for (int i = 0; i < kMatrices; ++i) {
        shared.stages.weights[stage].copy<Tiling::kColumns>(b[i].after(step * kWeightBytes),
                                                            i * Tiling::kColumns);
      }
      shared.stages.rows[stage].copy<Tiling::kRows>(a.after(step * kRowBytes), 0);
    }
    ptx::cp_async_commit_group();
  };
#pragma unroll 1
  for (int step = 0; step < Tiling::kStages - 1; ++step) load(step);

  StreamingCore core;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    ptx::cp_async_wait_group<Tiling::kStages - 2>();
    __syncthreads();
    load(step + Tiling::kStages - 1);
    const int stage = uint32(step) % Tiling::kStages;
    if (multiplies) {
      core.multiply(WeightPanel::Reader(shared.stages.weights[stage],
                                        b[0].after(step * kWeightBytes), first_line, chunk),
                    shared.stages.rows[stage].chunks[chunk]);
    }
  }
  __syncthreads();
  if (multiplies) store_sums(core.finish(), first_line, shared.sums[chunk]);
  __syncthreads();
}
