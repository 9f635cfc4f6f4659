#pragma once

// The body of the register-tiled and the `mma.sync` kernels: a block for each tile, and a ring of
// stages in shared memory that asynchronous copies fill. The kernels differ in their `Core`, which
// multiplies a stage one slice of K at a time.

#include "gemm/copiers.cuh"

// `kRows` of A or B by `Tiling::kDepth` of K in shared memory. To keep the core's loads clear of
// bank conflicts, its lines are padded, or with no padding have their 16-byte pieces permuted.
template <int kRowCount, bool kIsKMajor, int kPaddingBytes>
struct Panel {
  static constexpr int kRows = kRowCount;
  static constexpr bool kKMajor = kIsKMajor;
  static constexpr int kLineBytes = (kKMajor ? Tiling::kDepth : kRows) * sizeof(Element);

  alignas(16) char bytes[(kKMajor ? kRows : Tiling::kDepth) * (kLineBytes + kPaddingBytes)];

  static constexpr int offset(Spot spot) {
    const int line = kKMajor ? spot.row : spot.k;
    const int place = (kKMajor ? spot.k : spot.row) * sizeof(Element);
    if (kPaddingBytes > 0) return line * (kLineBytes + kPaddingBytes) + place;
    constexpr int kPeriod = kLineBytes < 128 ? kLineBytes : 128;
    return line * kLineBytes + (place ^ (line * kPeriod / 8 & kPeriod - 16));
  }

  // The element at `origin + step`, which share no bit. For a constant `step`, this is at most one
  // instruction on top of the origin's address.
  __forceinline__ Element* at(Spot origin, Spot step) {
    constexpr int kPermuted = kPaddingBytes > 0 ? 0 : 0x70;
    char* base = bytes + (offset(origin) ^ (offset(step) & kPermuted));
    return reinterpret_cast<Element*>(base + (offset(step) & ~kPermuted));
  }
};

// A tile's accumulators on their way from the core's arrangement to the epilogue's.
struct alignas(16) AccumulatorTile {
  Accumulator rows[Tiling::kRows][Tiling::kColumns + 8];

  template <int kCount>
  struct alignas(kCount * sizeof(Accumulator) < 16 ? 8 : 16) Neighbours {
    Array<Accumulator, kCount> values;
  };

  template <int kCount>
  __forceinline__ Array<Accumulator, kCount>& at(int row, int column) {
    return reinterpret_cast<Neighbours<kCount>&>(rows[row][column]).values;
  }
};

// The part of the tile that a warp accumulates.
struct WarpTile {
  static constexpr int kRows = Tiling::kRows / Tiling::kWarpsDown;
  static constexpr int kColumns = Tiling::kColumns / Tiling::kWarpsAcross;

  const int lane = threadIdx.x % kWarpSize;
  const int row = threadIdx.x / kWarpSize % Tiling::kWarpsDown * kRows;
  const int column = threadIdx.x / kWarpSize / Tiling::kWarpsDown * kColumns;
};

template <class Core>
struct Stage {
  typename Core::PanelA a;
  typename Core::PanelB b;
};

// Each slice's fragments are loaded while the one before is multiplied, across stages too.
template <class Core>
__forceinline__ void accumulate(const Gemm& gemm, const Windows& windows, const Tile& tile,
                                Stage<Core>* stages, Core& core) {
  Copier<Problem::kPatchesA, typename Core::PanelA, Problem::A> a(gemm, windows, tile, gemm.a(),
                                                                  tile.row, tile.row_end(gemm));
  Copier<Problem::kPatchesB, typename Core::PanelB, Problem::B> b(gemm, windows, tile, gemm.b(),
                                                                  tile.column, gemm.n);
  int64 uncopied = tile.k_count(gemm);
  const auto next_depth = [&] {
    const int depth = max(min(uncopied, int64(Tiling::kDepth)), 0ll);
    uncopied -= Tiling::kDepth;
    return depth;
  };

#pragma unroll 1
  for (int stage = 0; stage < Tiling::kStages - 1; ++stage) {
    const int depth = next_depth();
    a.copy_next(stages[stage].a, depth);
    b.copy_next(stages[stage].b, depth);
    ptx::cp_async_commit_group();
  }
  ptx::cp_async_wait_group<Tiling::kStages - 2>();
  __syncthreads();

  static_assert(Core::kSlices % 2 == 0);
  typename Core::Fragments fragments[2];
  int reading = 0;
  int writing = Tiling::kStages - 1;
  core.load(stages[reading], 0, fragments[0]);
#pragma unroll 1
  while (uncopied > -(Tiling::kStages - 1) * Tiling::kDepth) {
    const int depth = next_depth();
#pragma unroll
    for (int slice = 0; slice < Core::kSlices; ++slice) {
      if (slice == Core::kSlices - 1) {
        ptx::cp_async_wait_group<Tiling::kStages - 2>();
        __syncthreads();
        writing = reading;
        reading = reading + 1 == Tiling::kStages ? 0 : reading + 1;
      }
      core.load(stages[reading], (slice + 1) % Core::kSlices, fragments[(slice + 1) % 2]);
      if (slice == 0) a.copy_next(stages[writing].a, depth);
      if (slice == Core::kSlices / 2 - 1) {
        b.copy_next(stages[writing].b, depth);
        ptx::cp_async_commit_group();
      }
      core.multiply(fragments[slice % 2]);
    }
  }
  ptx::cp_async_wait_group<0>();
  __syncthreads();
}

template <class Core>
__forceinline__ void compute_tile(const Gemm& gemm, const Program::Scalars& scalars,
                                  const Windows& windows) {
  union Shared {
    Stage<Core> stages[Tiling::kStages];
    AccumulatorTile accumulators;
  };
  static_assert(sizeof(Shared) <= Tiling::kSharedBytes);
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);

  if (batch_of_block() >= gemm.batch_count) return;
  if constexpr (Problem::kGroupsM || Problem::kGroupsK) wait_for_earlier_kernels();
  if constexpr (Problem::kGroupsM) {
    zero_rows_of_no_group(gemm, kThreads);
    if (blockIdx.x >= BlockWalk::count_tiles(gemm)) return;
  }
  const Tile tile = tile_of_block(gemm);
  wait_for_earlier_kernels();
  if (tile.is_skipped(gemm)) return;

  Core core;
  accumulate(gemm, windows, tile, shared.stages, core);
  let_next_kernel_start();
  core.store(shared.accumulators);
  __syncthreads();
  BlockEpilogue(gemm, scalars, tile)
      .run([&](int row, int column) { return shared.accumulators.template at<kRun>(row, column); },
           memory);
}
