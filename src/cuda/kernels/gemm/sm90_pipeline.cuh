#pragma once

// The main loop of the Hopper kernel: a ring of stages that TMA fills and `wgmma` reads.

#include "gemm/patches.cuh"
#include "gemm/sm90_tile.cuh"

// A slab is 128 bytes of K. A stage has more than one where the tile is so small that a step would
// take longer to wait for and to issue than to multiply.
constexpr int kSlabDepth = 128 / sizeof(Element);
constexpr int kSlabs = Tiling::kDepth / kSlabDepth;

// `kRows` of A or B in a slab. `kSharers` blocks of the cluster, `kRankStep` apart, need the same
// panel, and each multicasts a share of its lines.
template <int kRows, bool kKMajor, int kSharers, int kRankStep>
struct SwizzledPanel {
  static constexpr int kLines = kKMajor ? kRows : kSlabDepth;

  SwizzledTile<Element, kLines, kKMajor ? kSlabDepth : kRows> tile;

  static_assert(kSharers <= 2);
  static __forceinline__ int share() { return Schedule::Scheduler::rank() / kRankStep % kSharers; }
  static __forceinline__ int first_line() { return share() * (kLines / kSharers); }
  static __forceinline__ uint16 ranks() {
    return (1 | 1 << kRankStep) << (Schedule::Scheduler::rank() - share() * kRankStep);
  }

  __forceinline__ void load(const TensorMap& map, const Operand& operand, const Tile& at, int row,
                            int k, uint64& barrier) {
    const ptx::Coordinates first =
        Problem::kGroupsK ? ragged_coordinates(at, row, k)
                          : coordinates_of(operand, at, kKMajor ? k : row, kKMajor ? row : k);
    tma_load<(kSharers > 1)>(tile, map, first, barrier, first_line(), ranks());
  }

  // A strip is some channels of one tap. Past the last of the `terms`, it is read from past the
  // last image, which gives zeros.
  __forceinline__ void load_patches(const TensorMap& map, const Windows& windows,
                                    const FirstPatch& first, int window, int term, int terms,
                                    uint64& barrier) {
    const Corner corner = corner_of(windows, first.window + window + first_line());
#pragma unroll
    for (int strip = 0; strip < tile.kStrips; ++strip, term += tile.kStripExtent) {
      const Tap tap = tap_of(windows, term < terms ? term : 0);
      ptx::tma_load_im2col<(kSharers > 1)>(ptx::shared_address(tile.bytes) +
                                               strip * tile.kStripBytes +
                                               first_line() * tile.kLineBytes,
                                           map,
                                           {first.channel + tap.channel, corner.x, corner.y,
                                            term < terms ? corner.image : windows.count},
                                           tap.x, tap.y, barrier, ranks());
    }
  }

  __forceinline__ uint64 descriptor(int row, int slice) const {
    return wgmma_descriptor<kKMajor>(tile, row, slice);
  }
};

struct Slab {
  // Of a short A, only the first rows are loaded. What `wgmma` reads after them ends up in rows of
  // the tile that are outside the output.
  SwizzledPanel<Tiling::kLoadedRows, Problem::A::kKMajor, Tiling::kClusterAcross,
                Tiling::kClusterDown>
      a;
  SwizzledPanel<Tiling::kColumns, Problem::B::kKMajor, Tiling::kClusterDown, 1> b;
};

using Stage = Array<Slab, kSlabs>;
using Stages = Array<Stage, Tiling::kStages>;
using StagePipeline = Pipeline<Tiling::kStages, 4 * kConsumersPerTile, kClusterSize>;
using StageCursor = StagePipeline::Cursor;

// Run by one thread.
__forceinline__ void produce(const Gemm& gemm, const LiveSizes& live, const TensorMaps& maps,
                             const Windows& windows, Stages& stages, StagePipeline& pipeline) {
  Schedule schedule(gemm, live);
  StageCursor cursor;
  for (int turn = 0; schedule.has(turn); ++turn) {
    const Tile tile = schedule[turn];
    if (turn == 0) wait_for_earlier_kernels();
    const int steps = schedule.steps(turn);
    const FirstPatch first(gemm, windows, tile);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor.advance()) {
      uint64& full = pipeline.acquire(cursor);
      ptx::mbarrier_arrive_expect_tx(full, sizeof(Stage));
#pragma unroll
      for (int i = 0; i < kSlabs; ++i) {
        Slab& slab = stages[cursor.slot][i];
        const int k = tile.k_begin(gemm) + step * Tiling::kDepth + i * kSlabDepth;
        if constexpr (Problem::kPatchesA) {
          slab.a.load_patches(maps.maps[0], windows, first, tile.row, k, gemm.k, full);
        } else {
          slab.a.load(maps.maps[0], gemm.a(), tile, tile.row, k, full);
        }
        if constexpr (Problem::kPatchesB) {
          slab.b.load_patches(maps.maps[1], windows, first, k, tile.column, gemm.n, full);
        } else {
          slab.b.load(maps.maps[1], gemm.b(), tile, tile.column, k, full);
        }
      }
    }
  }
  let_next_kernel_start();
  pipeline.drain(cursor);
}

// Starts the MMAs of a slab's 64 rows from `row`.
__forceinline__ void start_block(const Slab& slab, int row, BlockSums& sums, bool add) {
#pragma unroll
  for (int slice = 0; slice < 4; ++slice) {
    ptx::wgmma<Element, !Problem::A::kKMajor, !Problem::B::kKMajor>(
        sums, slab.a.descriptor(row, slice), slab.b.descriptor(0, slice), add || slice > 0);
  }
}

// Multiplies the `steps` stages from `cursor`, in the rows from `first_row`. Calls `started(step)`
// while that step's MMAs are under way.
template <class Started>
__forceinline__ void accumulate(const Stages& stages, StagePipeline& pipeline, StageCursor& cursor,
                                int steps, int first_row, TileSums& sums, const Started& started) {
  uint32 previous = 0;
  int step = 0;
#pragma unroll 1
  do {
    pipeline.wait(cursor);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSlabs * kRowBlocks; ++i) {
      const int slab = i / kRowBlocks;
      const int block = i % kRowBlocks;
      start_block(stages[cursor.slot][slab], first_row + 64 * block, sums[block],
                  step > 0 || slab > 0);
    }
    ptx::wgmma_commit();
    // One step's MMAs stay in flight, so that the tensor cores never wait for this thread.
    ptx::wgmma_wait<1>();
    if (step > 0) pipeline.release(previous);
    started(step);
    previous = cursor.slot;
    cursor.advance();
  } while (++step < steps);
  ptx::wgmma_wait<0>();
#pragma unroll
  for (int block = 0; block < kRowBlocks; ++block) sums[block].pin();
  pipeline.release(previous);
}

// The same for FP8, whose tensor cores keep fewer bits than float32 has: each slab's result is
// added in registers. The tensor cores work for the other consumer meanwhile.
template <class Started>
__forceinline__ void accumulate_in_registers(const Stages& stages, StagePipeline& pipeline,
                                             StageCursor& cursor, int steps, int first_row,
                                             TileSums& sums, const Started& started) {
  sums = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step, cursor.advance()) {
    pipeline.wait(cursor);
#pragma unroll
    for (int piece = 0; piece < kSlabs * kRowBlocks; ++piece) {
      const int block = piece % kRowBlocks;
      const bool is_last = piece == kSlabs * kRowBlocks - 1;
      BlockSums part;
      ptx::wgmma_fence();
      start_block(stages[cursor.slot][piece / kRowBlocks], first_row + 64 * block, part, false);
      ptx::wgmma_commit();
      if (is_last) started(step);
      ptx::wgmma_wait<0>();
      part.pin();
      if (is_last) pipeline.release(cursor.slot);
#pragma unroll
      for (int i = 0; i < Tiling::kColumns / 2; ++i) sums[block][i] += part[i];
      sums[block].pin();
    }
  }
}
