#pragma once

// The main loop of the Hopper kernel: a ring of stages that the tensor memory accelerator fills and
// `wgmma` reads.

#include "gemm/sm90_tile.cuh"

// A slab is 128 bytes of K. A stage has more than one where the tile is so small that a step would
// take longer to wait for and to issue than to multiply.
constexpr int kSlabDepth = 128 / sizeof(Element);
constexpr int kSlabs = Tiling::kDepth / kSlabDepth;

// `kRows` of A or B in a slab, swizzled as both units expect. `kSharers` blocks of the
// cluster, `kRankStep` apart, need the same panel, and each loads a share of its lines for all.
//
// A K-major panel has a line for each row. Another has strips of 64 rows, with a line for each k.
// A half-used strip is loaded whole, since a short line costs the accelerator as much as a full
// one.
template <int kRows, bool kKMajor, int kSharers, int kRankStep>
struct alignas(1024) SwizzledPanel {
  static constexpr int kStripRows = kRows < 64 ? kRows : 64;
  static constexpr int kStrips = ceil_div(kRows, kStripRows);
  static constexpr int kBytes = (kKMajor ? kRows : kStrips * kStripRows) * 128;
  static constexpr int kLineBytes = kKMajor ? 128 : kStripRows * sizeof(Element);
  static constexpr int kStripBytes = kStripRows * 128;

  char bytes[kBytes];

  __forceinline__ void load(const TensorMap& map, const Operand& operand, const Tile& tile, int row,
                            int k, uint64& barrier) {
    static_assert(kSharers <= 2);
    const int share = Schedule::rank() / kRankStep % kSharers;
    const uint16 ranks = (1 | 1 << kRankStep) << (Schedule::rank() - share * kRankStep);
    const int line = share * ((kKMajor ? kRows : kSlabDepth) / kSharers);
    const uint32 target = ptx::shared_address(bytes) + line * kLineBytes;
    if constexpr (kKMajor) {
      ptx::load_box<(kSharers > 1)>(target, map, corner_of(operand, tile, k, row + line), barrier,
                                    ranks);
    } else {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        ptx::load_box<(kSharers > 1)>(target + strip * kStripBytes, map,
                                      corner_of(operand, tile, row + strip * kStripRows, k + line),
                                      barrier, ranks);
      }
    }
  }

  // The rows from `row`, a multiple of 64, in one of the four slices of K.
  __forceinline__ uint64 descriptor(int row, int slice) const {
    constexpr int kSliceBytes = kKMajor ? 32 : kSlabDepth / 4 * kLineBytes;
    return ptx::matrix_descriptor < kLineBytes,
           kKMajor ? 16
                   : kStripBytes > (ptx::shared_address(bytes), row * 128 + slice * kSliceBytes);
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
using StageCursor = RingCursor<Tiling::kStages>;

struct StageBarriers {
  uint64 filled[Tiling::kStages];
  // Each warp that reads a stage signals every block of the cluster.
  uint64 emptied[Tiling::kStages];

  __forceinline__ void initialize(int stage) {
    ptx::initialize_barrier(filled[stage], 1);
    ptx::initialize_barrier(emptied[stage], 4 * kConsumersPerTile * kClusterSize);
  }

  __forceinline__ void release(int stage) {
    const int lane = threadIdx.x % kWarpSize;
    if constexpr (kClusterSize == 1) {
      if (lane == 0) ptx::arrive(emptied[stage]);
    } else {
      if (lane < kClusterSize) ptx::arrive_at(emptied[stage], lane);
    }
  }
};

// Run by one thread.
__forceinline__ void produce(const Gemm& gemm, const TensorMaps& maps, Stages& stages,
                             StageBarriers& barriers) {
  const Schedule schedule(gemm);
  StageCursor cursor;
  for (int turn = 0; schedule.has(turn); ++turn) {
    const Tile tile = schedule[turn];
    if (turn == 0) wait_for_earlier_kernels();
#pragma unroll 1
    for (int step = 0; step < schedule.steps(); ++step, cursor.advance()) {
      const int k = tile.k_begin(gemm) + step * Tiling::kDepth;
      uint64& filled = barriers.filled[cursor.slot];
      ptx::wait_for_phase(barriers.emptied[cursor.slot], cursor.parity ^ 1);
      ptx::arrive_and_expect(filled, sizeof(Stage));
#pragma unroll
      for (int i = 0; i < kSlabs; ++i) {
        Slab& slab = stages[cursor.slot][i];
        slab.a.load(maps.maps[0], gemm.a(), tile, tile.row, k + i * kSlabDepth, filled);
        slab.b.load(maps.maps[1], gemm.b(), tile, tile.column, k + i * kSlabDepth, filled);
      }
    }
  }
  let_next_kernel_start();
  // A block's shared memory must outlive the signals that the rest of its cluster sends there.
  if constexpr (kClusterSize > 1) {
#pragma unroll 1
    for (int stage = 0; stage < Tiling::kStages; ++stage, cursor.advance()) {
      ptx::wait_for_phase(barriers.emptied[cursor.slot], cursor.parity ^ 1);
    }
  }
}

__forceinline__ void pin(BlockSums& sums) {
#pragma unroll
  for (int i = 0; i < Tiling::kColumns / 2; ++i) ptx::pin(sums[i]);
}

// Starts the product of a slab's 64 rows from `row`.
__forceinline__ void start_block(const Slab& slab, int row, BlockSums& sums, bool add) {
#pragma unroll
  for (int slice = 0; slice < 4; ++slice) {
    ptx::start_product<Element, !Problem::A::kKMajor, !Problem::B::kKMajor>(
        sums, slab.a.descriptor(row, slice), slab.b.descriptor(0, slice), add || slice > 0);
  }
}

// Multiplies the `steps` stages from `cursor`, in the rows from `first_row`. Calls `started(step)`
// while that step's products are under way.
template <class Started>
__forceinline__ void accumulate(const Stages& stages, StageBarriers& barriers, StageCursor& cursor,
                                int steps, int first_row, TileSums& sums, const Started& started) {
  uint32 previous = 0;
  int step = 0;
#pragma unroll 1
  do {
    ptx::wait_for_phase(barriers.filled[cursor.slot], cursor.parity);
    ptx::begin_products();
#pragma unroll
    for (int i = 0; i < kSlabs * kRowBlocks; ++i) {
      const int slab = i / kRowBlocks;
      const int block = i % kRowBlocks;
      start_block(stages[cursor.slot][slab], first_row + 64 * block, sums[block],
                  step > 0 || slab > 0);
    }
    ptx::commit_products();
    // One step's products stay in flight, so that the tensor cores never wait for this thread.
    ptx::wait_for_products<1>();
    if (step > 0) barriers.release(previous);
    started(step);
    previous = cursor.slot;
    cursor.advance();
  } while (++step < steps);
  ptx::wait_for_products<0>();
#pragma unroll
  for (int block = 0; block < kRowBlocks; ++block) pin(sums[block]);
  barriers.release(previous);
}

// The same for FP8, whose tensor cores keep fewer bits than float32 has: each slab's product is
// added in registers. The tensor cores work for the other consumer meanwhile.
template <class Started>
__forceinline__ void accumulate_in_registers(const Stages& stages, StageBarriers& barriers,
                                             StageCursor& cursor, int steps, int first_row,
                                             TileSums& sums, const Started& started) {
  sums = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step, cursor.advance()) {
    ptx::wait_for_phase(barriers.filled[cursor.slot], cursor.parity);
#pragma unroll
    for (int piece = 0; piece < kSlabs * kRowBlocks; ++piece) {
      const int block = piece % kRowBlocks;
      const bool is_last = piece == kSlabs * kRowBlocks - 1;
      BlockSums part;
      ptx::begin_products();
      start_block(stages[cursor.slot][piece / kRowBlocks], first_row + 64 * block, part, false);
      ptx::commit_products();
      if (is_last) started(step);
      ptx::wait_for_products<0>();
      pin(part);
      if (is_last) barriers.release(cursor.slot);
#pragma unroll
      for (int i = 0; i < Tiling::kColumns / 2; ++i) sums[block][i] += part[i];
      pin(sums[block]);
    }
  }
}
