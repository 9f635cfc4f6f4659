#pragma once

// Attention on Hopper. A block stays on its multiprocessor. One warp, the producer, chooses the
// tiles and their steps, and loads them by TMA; a consumer warpgroup for each 64 rows does as it is
// told. The pass's file defines `attend`.

#include "attention/tiles.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/scheduler.cuh"
#include "sm90/tile.cuh"

constexpr int kConsumers = kRows / 64;
static_assert(kConsumers == 2);
// The 168 registers that each thread starts with, shared out anew.
constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;

struct TensorMaps {
  TensorMap resident[2], streamed[2];
};

template <int kStages>
using Ring = Pipeline<kStages, kConsumers * kWarpgroupSize>;

struct Shared {
  Residents residents[Tiling::kResidentStages];
  FirstTile first[Tiling::kFirstStages];
  SecondTile second[Tiling::kSecondStages];
  // These three travel with the first tiles, and with the residents.
  alignas(16) ColumnTerms terms[Tiling::kFirstStages];
  alignas(8) uint2 steps[Tiling::kFirstStages];
  Tile tiles[Tiling::kResidentStages];

  Ring<Tiling::kResidentStages> resident_ring;
  Ring<Tiling::kFirstStages> first_ring;
  Ring<Tiling::kSecondStages> second_ring;
  // For a tile that the producer must mend before the consumers see it.
  uint64 landed;
};
static_assert(sizeof(Shared) <= Tiling::kSharedBytes);

struct Cursors {
  RingCursor<Tiling::kResidentStages> resident;
  RingCursor<Tiling::kFirstStages> first;
  RingCursor<Tiling::kSecondStages> second;
};

class Producer {
 public:
  __forceinline__ Producer(const Attention& attention, const TensorMaps& maps, Shared& shared)
      : attention_(attention), maps_(maps), shared_(shared) {}

  __forceinline__ void run() {
    const DynamicScheduler scheduler{attention_.tiles_taken};
    for (uint32 index = scheduler.first(); index < attention_.tiles;
         index = scheduler.after(index)) {
      const Tile tile = locate_tile(attention_, index);
      Walk walk(attention_, tile);
      // The first step does not wait for the last tile's residents to be released.
      for (bool is_first = true; is_first || !walk.is_done(); is_first = false) {
        load_step(tile, walk.next());
        if (is_first) load_residents(tile);
      }
    }
    let_next_kernel_start();
    uint64& full = shared_.resident_ring.acquire(at_.resident);
    if (!ptx::elect_sync()) return;
    shared_.tiles[at_.resident.slot].batch = -1;
    ptx::mbarrier_arrive(full);
  }

 private:
  // A map has one entry along an axis that its operand is broadcast over.
  static __forceinline__ ptx::Coordinates coordinates(const Strided& view, int batch, int head,
                                                      int row) {
    return {0, row, view.head == 0 ? 0 : head, view.batch == 0 ? 0 : batch};
  }

  __forceinline__ void load_residents(const Tile& tile) {
    uint64& full = shared_.resident_ring.acquire(at_.resident);
    if (ptx::elect_sync()) {
      const auto load = [&](auto& target, int which) {
        tma_load(target, maps_.resident[which],
                 coordinates(attention_.resident[which], tile.batch, tile.head, tile.first_row),
                 full);
      };
      shared_.tiles[at_.resident.slot] = tile;
      ptx::mbarrier_arrive_expect_tx(full, sizeof(Residents));
      [&](auto& residents) {
        load(residents.first, 0);
        if constexpr (kTwoResidents) load(residents.second, 1);
      }(shared_.residents[at_.resident.slot]);
    }
    at_.resident.advance();
  }

  __forceinline__ void load_step(const Tile& tile, const Step& step) {
    const uint32 stale = stale_rows(tile, step);
    uint64& full = shared_.first_ring.acquire(at_.first);
    if (ptx::elect_sync()) {
      shared_.steps[at_.first.slot] = {uint32(step.first) << 2 | step.is_cut << 1 | step.is_last,
                                       uint32(step.head)};
    }
    load(shared_.first[at_.first.slot], 0, tile, step, stale, full);
    at_.first.advance();
    load(shared_.second[at_.second.slot], 1, tile, step, stale,
         shared_.second_ring.acquire(at_.second));
    at_.second.advance();
  }

  // Bit j tells whether row `32 * j + lane` of the step must be read as zeros.
  __forceinline__ uint32 stale_rows(const Tile& tile, const Step& step) const {
    if (!step.is_cut) return 0;
    const int length = kKeyRows ? attention_.queries : attention_.keys;
    uint32 rows = 0;
#pragma unroll
    for (int j = 0; j < kColumns / kWarpSize; ++j) {
      const int index = step.first + j * kWarpSize + lane_id();
      rows |= (index < length && !tile.streamed_counts(attention_, step.head, index)) << j;
    }
    return rows;
  }

  template <class Target>
  __forceinline__ void load(Target& target, int which, const Tile& tile, const Step& step,
                            uint32 stale, uint64& full) {
    const bool mends = __ballot_sync(~0u, stale != 0) != 0;
    if (ptx::elect_sync()) {
      uint64& barrier = mends ? shared_.landed : full;
      const bool has_terms = kKeyRows && which == 0;
      ptx::mbarrier_arrive_expect_tx(barrier, sizeof(Target) + has_terms * sizeof(ColumnTerms));
      tma_load(target, maps_.streamed[which],
               coordinates(attention_.streamed[which], tile.batch, step.head, step.first), barrier);
      if (has_terms) {
        ptx::cp_async_bulk(ptx::shared_address(&shared_.terms[at_.first.slot]),
                           terms_of(attention_, tile.batch, step.head, step.first),
                           sizeof(ColumnTerms), barrier);
      }
    }
    if (!mends) return;
    ptx::mbarrier_wait(shared_.landed, landed_parity_);
    landed_parity_ ^= 1;
#pragma unroll 1
    for (; stale != 0; stale &= stale - 1) {
      const int line = (__ffs(stale) - 1) * kWarpSize + lane_id();
#pragma unroll 1
      for (int element = 0; element < Target::kStrips * Target::kStripExtent; element += 8) {
        *reinterpret_cast<uint4*>(target.bytes + Target::offset(line, element)) = {};
      }
    }
    ptx::fence_proxy_async();
    __syncwarp();
    if (ptx::elect_sync()) ptx::mbarrier_arrive(full);
  }

  const Attention& attention_;
  const TensorMaps& maps_;
  Shared& shared_;
  Cursors at_;
  uint32 landed_parity_ = 0;
};

// A consumer's side of the rings. Each tile is released once, after its last MMA has ended. The two
// consumers fall out of step by themselves, so making them take turns gains nothing.
class Feed {
 public:
  static constexpr bool kIsAsynchronous = true;

  __forceinline__ Feed(Shared& shared, int consumer) : shared_(shared), consumer_(consumer) {}

  // False after the block's last tile.
  __forceinline__ bool wait_for_residents() {
    shared_.resident_ring.wait(at_.resident);
    return int(warp_uniform(tile().batch)) >= 0;
  }
  __forceinline__ const Tile& tile() const { return shared_.tiles[at_.resident.slot]; }
  __forceinline__ const Residents& residents() const {
    return shared_.residents[at_.resident.slot];
  }
  __forceinline__ int first_row() const { return 64 * consumer_; }
  __forceinline__ void release_residents() { release(shared_.resident_ring, at_.resident); }

  __forceinline__ Step wait_for_first() {
    shared_.first_ring.wait(at_.first);
    const uint2 words = shared_.steps[at_.first.slot];
    const uint32 word = warp_uniform(words.x);
    return {int(words.y), int(word >> 2), (word & 2) != 0, (word & 1) != 0};
  }
  __forceinline__ const FirstTile& first() const { return shared_.first[at_.first.slot]; }
  __forceinline__ const ColumnTerms& terms() const { return shared_.terms[at_.first.slot]; }
  __forceinline__ void release_first() { release(shared_.first_ring, at_.first); }

  __forceinline__ void wait_for_second() { shared_.second_ring.wait(at_.second); }
  __forceinline__ const SecondTile& second() const { return shared_.second[at_.second.slot]; }
  __forceinline__ void release_second() { release(shared_.second_ring, at_.second); }

 private:
  template <class AnyRing>
  static __forceinline__ void release(AnyRing& ring, typename AnyRing::Cursor& cursor) {
    ring.release_own(cursor.slot);
    cursor.advance();
  }

  Shared& shared_;
  const int consumer_;
  Cursors at_;
};

// Starts `sums = resident[rows from first_row] @ streamedᵀ` over `kDepth` columns of both.
template <int kDepth, class Resident, class Streamed>
__forceinline__ void mma_transposed(Fragment<float, kColumns>& sums, const Resident& resident,
                                    int first_row, const Streamed& streamed) {
  ptx::wgmma_fence();
#pragma unroll
  for (int slice = 0; slice < kDepth / 16; ++slice) {
    ptx::wgmma<Element, false, false>(sums, wgmma_descriptor<true>(resident, first_row, slice),
                                      wgmma_descriptor<true>(streamed, 0, slice), slice > 0);
  }
  ptx::wgmma_commit();
}

// Starts `sums = operand @ streamed`, plus `sums` if `add`.
template <int kWidth, class Streamed>
__forceinline__ void mma(Fragment<float, kWidth>& sums, const OperandFragment<kColumns>& operand,
                         const Streamed& streamed, bool add = true) {
  ptx::wgmma_fence();
#pragma unroll
  for (int slice = 0; slice < kColumns / 16; ++slice) {
    ptx::wgmma<Element, true>(sums, operand.slices[slice],
                              wgmma_descriptor<false>(streamed, 0, slice), add || slice > 0);
  }
  ptx::wgmma_commit();
}

// Has the registers of an `mma` written by now.
__forceinline__ void pin(auto& sums, auto& operand) {
  sums.pin();
  operand.pin();
}

// Waits for all but the last `kPending` calls of the two above. One of those ended makes `sums`.
template <int kPending>
__forceinline__ void wait_for_mmas(auto& sums) {
  ptx::wgmma_wait<kPending>();
  sums.pin();
}

__forceinline__ void attend(const Attention& attention, const Functions& functions, Feed& feed);

extern "C" __global__ void __launch_bounds__((1 + kConsumers) * kWarpgroupSize, 1)
    TENFUSE_ENTRY(const __grid_constant__ Attention attention,
                  const __grid_constant__ Functions functions,
                  const __grid_constant__ TensorMaps maps) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared_memory());
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (threadIdx.x < Tiling::kResidentStages) shared.resident_ring.initialize(threadIdx.x);
  if (threadIdx.x < Tiling::kFirstStages) shared.first_ring.initialize(threadIdx.x);
  if (threadIdx.x < Tiling::kSecondStages) shared.second_ring.initialize(threadIdx.x);
  if (warp == kConsumerWarps && ptx::elect_sync()) {
    ptx::mbarrier_init(shared.landed, 1);
    ptx::prefetch_tensormap(maps.resident[0]);
    if (kTwoResidents) ptx::prefetch_tensormap(maps.resident[1]);
    ptx::prefetch_tensormap(maps.streamed[0]);
    ptx::prefetch_tensormap(maps.streamed[1]);
  }
  ptx::fence_mbarrier_init();
  __syncthreads();
  wait_for_earlier_kernels();

  if (warp >= kConsumerWarps) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (warp == kConsumerWarps) Producer(attention, maps, shared).run();
  } else {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    Feed feed(shared, warp / 4);
    attend(attention, functions, feed);
  }
}
