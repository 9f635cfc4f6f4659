#pragma once

// What the producer and the consumers of the Hopper kernel agree on: the tiles, their order, and
// the tensor maps.

#include "common/fragment.cuh"
#include "gemm/groups.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/scheduler.cuh"
#include "sm90/tile.cuh"

using Tile = TileAt<int>;

constexpr int kConsumers = 2;
constexpr int kClusterSize = Tiling::kClusterDown * Tiling::kClusterAcross;

// A consumer has a tile to itself, or the upper or lower half of one, in blocks of 64 rows.
constexpr int kConsumersPerTile = Tiling::kPingPong ? 1 : kConsumers;
constexpr int kConsumerRows = Tiling::kRows / kConsumersPerTile;
constexpr int kRowBlocks = kConsumerRows / 64;

using BlockSums = Fragment<Accumulator, Tiling::kColumns>;
using TileSums = Array<BlockSums, kRowBlocks>;

// How many of the first `end` inputs and outputs, counted from `begin`, are reached by `access`.
constexpr int count_of(Access access, int begin, int end) {
  int count = 0;
  for (int slot = begin; slot < end; ++slot) count += Problem::kAccess[slot] == access;
  return count;
}

// Every map has four axes: the contiguous one, the other of the matrix, and the batch's two.
struct TensorMaps {
  // A, B, then each dense input and output.
  TensorMap maps[2 + count_of(Access::Dense, 0, Program::kInputs + Program::kOutputs)];

  template <int kSlot>
  __forceinline__ const TensorMap& input() const {
    return maps[Index<2 + count_of(Access::Dense, 0, kSlot)>::value];
  }
  template <int kSlot>
  __forceinline__ const TensorMap& output() const {
    return input<Program::kInputs + kSlot>();
  }
};

__forceinline__ ptx::Coordinates coordinates_of(const Operand& operand, const Tile& tile, int inner,
                                                int outer) {
  static_assert(Problem::kBatchAxes == 2);
  return {inner, outer, tile.map_index(operand, 1), tile.map_index(operand, 0)};
}

// TMA clips at the end of the tile's group, though the host does not know where that is. Such a map
// has `kLines` lines, and the group's last is taken as the last of them. Two more axes move the
// address back: one by whole lines, and one by a step that takes off `kLines` of them, modulo 2^64.
// The base address itself has to be a valid one.
__forceinline__ ptx::Coordinates ragged_coordinates(const Tile& tile, int inner, int outer) {
  constexpr int kLines = 1 << 30;
  return {inner, kLines - tile.group.end + outer, tile.group.end, kLines};
}

constexpr int kPatchRows = Tiling::kRows * Tiling::kClusterDown;
constexpr int kPatchColumns = Tiling::kColumns * Tiling::kClusterAcross;
using PatchWalk = GroupWalk<kPatchRows, kPatchColumns>;

// The rows and the length of K that the kernel works on.
class LiveSizes {
 public:
  // By whole warps.
  __forceinline__ explicit LiveSizes(const Gemm& gemm) : gemm_(gemm) {
    if constexpr (Problem::kHasLiveM || Problem::kHasLiveK || Problem::kGroupsM ||
                  Problem::kGroupsK) {
      wait_for_earlier_kernels();
    }
    if constexpr (Problem::kGroupsM) grouped_patches_ = PatchWalk::count_tiles(gemm);
    if constexpr (Problem::kHasLiveM) m_ = warp_uniform(*gemm.live_m);
    if constexpr (Problem::kHasLiveK) k_ = warp_uniform(*gemm.live_k);
  }

  __forceinline__ int64 m() const { return Problem::kHasLiveM ? m_ : gemm_.m; }
  __forceinline__ int64 k_span() const { return Problem::kHasLiveK ? k_ : gemm_.k_span; }
  __forceinline__ uint32 grouped_patches() const { return grouped_patches_; }

 private:
  const Gemm& gemm_;
  uint32 grouped_patches_ = 0;
  uint32 m_ = 0;
  uint32 k_ = 0;
};

// The tiles of this block. Clusters take turns at patches of neighbouring tiles; at an edge, a
// block's tile may lie wholly outside the output, and it still loads its share for the others.
class Schedule {
 public:
  using Scheduler = StaticScheduler<kClusterSize>;

  __forceinline__ Schedule(const Gemm& gemm, const LiveSizes& live)
      : gemm_(gemm),
        live_(live),
        per_matrix_(ceil_div<uint32>(live.m(), kPatchRows) *
                    ceil_div<uint32>(gemm.n, kPatchColumns)) {}

  __forceinline__ bool has(int turn) const {
    if constexpr (Problem::kGroupsM) return Scheduler::tile(turn) < live_.grouped_patches();
    return Scheduler::tile(turn) < per_matrix_ * uint32(gemm_.batch_count);
  }

  // For rising turns.
  __forceinline__ Tile operator[](int turn) {
    Tile tile = Problem::kGroupsM ? walk_.locate<int>(gemm_, Scheduler::tile(turn), band())
                                  : locate_tile<int, kPatchRows, kPatchColumns>(
                                        gemm_, live_.m(), Scheduler::tile(turn) / per_matrix_,
                                        Scheduler::tile(turn) % per_matrix_, band());
    tile.row += Scheduler::rank() % Tiling::kClusterDown * Tiling::kRows;
    tile.column += Scheduler::rank() / Tiling::kClusterDown * Tiling::kColumns;
    return tile;
  }

  // The stages that a tile takes. The last split of K runs on into zeros, as a group of K does.
  __forceinline__ int steps(int turn) const {
    if constexpr (Problem::kGroupsK) {
      const Span terms = gemm_.group(Scheduler::tile(turn) / per_matrix_);
      return ceil_div<uint32>(max(terms.end - terms.begin, 1), Tiling::kDepth);
    }
    return ceil_div<uint32>(live_.k_span(), Tiling::kDepth);
  }

 private:
  // A small B stays in the L2 in any order. A flat band then reaches device memory in longer runs.
  __forceinline__ uint32 band() const {
    constexpr int64 kSmallElements = (8 << 20) / sizeof(Element);
    constexpr uint32 kSquare = square_band(kPatchRows);
    return gemm_.n * gemm_.k <= kSmallElements ? ceil_div(kSquare, 4u) : kSquare;
  }

  const Gemm& gemm_;
  const LiveSizes& live_;
  const uint32 per_matrix_;
  PatchWalk walk_;
};
