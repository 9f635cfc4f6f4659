#pragma once

// The streaming kernel's main loop on `wgmma`, for a quantized weight. TMA brings the rows of A in
// slices of a chunk, so that even 256 rows leave room for a ring of stages. Each warp copies the
// blocks that it unpacks, and no barrier holds the block.

#include "gemm/streaming_panels.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tile.cuh"

// Of K: what a stage holds of each chunk of A, and what is unpacked at once.
constexpr int kSlice = Tiling::kRows <= 32 ? 256 : Tiling::kRows <= 64 ? 128 : 64;
constexpr int kGroup = 64;
constexpr int kSlices = kChunk / kSlice;
constexpr int kWeightStages = Tiling::kInputBuffers;
static_assert(Tiling::kWarpsDown == kChunks);

using RowMap = TensorMap;
using RowSlice = SwizzledTile<Element, Tiling::kRows, kSlice>;
using RowPipeline = Pipeline<Tiling::kStages, kThreads / kWarpSize>;
using WeightChunk = BlockPanel<Format, kChunk>;

struct Stages {
  RowSlice rows[Tiling::kStages][kChunks];
  WeightChunk weights[kWeightStages][kChunks];
};

struct Shared {
  union {
    Stages stages;
    SharedSums sums[kChunks];
  };
  RowPipeline pipeline;
};

// Loads the `index`th slice of each chunk.
__forceinline__ void load_rows(const Gemm& gemm, const Tile& tile, const RowMap& map, uint32 index,
                               Shared& shared) {
  const RowPipeline::Cursor cursor{index % Tiling::kStages, index / Tiling::kStages % 2};
  uint64& barrier = shared.pipeline.acquire(cursor);
  if (!ptx::elect_sync()) return;
  ptx::mbarrier_arrive_expect_tx(barrier, sizeof(shared.stages.rows[0]));
  const int k = tile.k_begin(gemm) + index / kSlices * Tiling::kDepth + index % kSlices * kSlice;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    tma_load(shared.stages.rows[cursor.slot][chunk], map,
             {k + chunk * kChunk, int(tile.row), tile.map_index(gemm.a(), 1),
              tile.map_index(gemm.a(), 0)},
             barrier);
  }
}

__forceinline__ Lines lines_of_warp(const Weights& b, int first_line, int chunk) {
  const Lines all = first_line < Tiling::kColumns ? b[0] : b[kMatrices - 1];
  const int first = first_line % Tiling::kColumns;
  return Lines{all.first + first * all.stride, all.stride, min(max(all.count - first, 0), 16),
               all.length}
      .after(WeightChunk::bytes_of(chunk * kChunk));
}

__forceinline__ void start_products(Sums& sums, const OperandFragment<kGroup>& weights,
                                    const RowSlice& rows, int k) {
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < kGroup / 16; ++i) {
    ptx::wgmma<Element, false>(sums, weights.slices[i], wgmma_descriptor<true>(rows, 0, k / 16 + i),
                               true);
  }
  ptx::wgmma_commit();
}

__forceinline__ void stream(const Gemm& gemm, const Tile& tile, const RowMap& map, const Weights& b,
                            Shared& shared) {
  constexpr int kStepBytes = WeightChunk::bytes_of(Tiling::kDepth);
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  const int first_line = warp % Tiling::kWarpsAcross * 16;
  const int chunk = kChunks == 1 ? 0 : warp / Tiling::kWarpsAcross;
  const int steps = ceil_div(int(tile.k_count(gemm)), Tiling::kDepth);

  const Lines own = lines_of_warp(b, first_line, chunk);
  RingCursor<kWeightStages> written, read;
  const auto load_weights = [&](int step) {
    if (step < steps) {
      shared.stages.weights[written.slot][chunk].copy<16, kWarpSize>(own.after(step * kStepBytes),
                                                                     first_line);
    }
    ptx::cp_async_commit_group();
    written.advance();
  };
  load_weights(0);
  if (threadIdx.x < Tiling::kStages) shared.pipeline.initialize(threadIdx.x);
  ptx::fence_mbarrier_init();
  __syncthreads();
  // Another warpgroup may be a slice behind, and the warp that loads should not wait for it.
  constexpr int kAhead = Tiling::kStages - 2;
  const auto load_slice = [&](int index) {
    if (warp == 0 && index < steps * kSlices) load_rows(gemm, tile, map, index, shared);
  };
#pragma unroll 1
  for (int index = 0; index < kAhead; ++index) load_slice(index);
#pragma unroll 1
  for (int step = 1; step < kWeightStages - 1; ++step) load_weights(step);

  Sums sums = {};
  RowPipeline::Cursor cursor;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, read.advance()) {
    ptx::cp_async_wait_group<kWeightStages - 2>();
    __syncwarp();
    const WeightChunk::Reader weights(
        shared.stages.weights[read.slot][chunk],
        b[0].after(step * kStepBytes + WeightChunk::bytes_of(chunk * kChunk)), first_line, 0);
    // Weights are unpacked into one set of registers while the tensor cores read the other.
    OperandFragment<kGroup> operands[2];
    int stage = 0;
#pragma unroll
    for (int k = 0; k < kChunk; k += kGroup) {
      const bool starts_slice = k % kSlice == 0;
      const int last_stage = stage;
      OperandFragment<kGroup>& operand = operands[k / kGroup % 2];
      operand = weights.operand<kGroup>(k);
      operand.pin();
      if (k == 0) sums.pin();
      if (starts_slice) {
        shared.pipeline.wait(cursor);
        stage = cursor.slot;
        cursor.advance();
      }
      start_products(sums, operand, shared.stages.rows[stage][chunk], k % kSlice);
      if (starts_slice) load_slice(step * kSlices + k / kSlice + kAhead);
      if (k == 0) {
        load_weights(step + kWeightStages - 1);
      } else {
        ptx::wgmma_wait<1>();
        operands[1 - k / kGroup % 2].pin();
        if (starts_slice) shared.pipeline.release(last_stage);
      }
    }
    // With any in flight at the loop's end, the compiler would serialize them all.
    ptx::wgmma_wait<0>();
    operands[1].pin();
    sums.pin();
    shared.pipeline.release(stage);
  }
  __syncthreads();
  store_sums(sums, first_line, shared.sums[chunk]);
  __syncthreads();
}
