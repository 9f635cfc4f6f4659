#pragma once

// The barriers of a ring of stages in shared memory, which a producer fills and consumers read.

#include "common/warp.cuh"
#include "sm90/ptx.cuh"

// A place in a ring of buffers, with the parity of the barriers' phase in this lap.
template <int kSize>
struct RingCursor {
  uint32 slot = 0;
  uint32 parity = 0;

  __forceinline__ void advance() {
    if (++slot == kSize) {
      slot = 0;
      parity ^= 1;
    }
  }

  __forceinline__ void skip(uint32 count) {
    parity ^= (slot + count) / kSize % 2;
    slot = (slot + count) % kSize;
  }
};

// `kReaders` of each block of the cluster read each stage: warps that `release` it, or threads that
// each `release_own` it.
template <int kStages, int kReaders, int kClusterSize = 1>
class Pipeline {
 public:
  using Cursor = RingCursor<kStages>;

  __forceinline__ void initialize(int stage) {
    ptx::mbarrier_init(full_[stage], 1);
    ptx::mbarrier_init(empty_[stage], kReaders * kClusterSize);
  }

  // Waits for the stage to be free. It is full after one arrival at the barrier that is returned,
  // and the bytes which that arrival expects.
  __forceinline__ uint64& acquire(const Cursor& cursor) {
    ptx::mbarrier_wait(empty_[cursor.slot], cursor.parity ^ 1);
    return full_[cursor.slot];
  }

  // A block's shared memory must outlive the signals that the rest of its cluster sends there.
  __forceinline__ void drain(Cursor cursor) {
    if constexpr (kClusterSize > 1) {
#pragma unroll 1
      for (int stage = 0; stage < kStages; ++stage, cursor.advance()) acquire(cursor);
    }
  }

  __forceinline__ void wait(const Cursor& cursor) {
    ptx::mbarrier_wait(full_[cursor.slot], cursor.parity);
  }

  // By a whole warp.
  __forceinline__ void release(int stage) {
    if constexpr (kClusterSize == 1) {
      if (lane_id() == 0) ptx::mbarrier_arrive(empty_[stage]);
    } else {
      if (lane_id() < kClusterSize) ptx::mbarrier_arrive_remote(empty_[stage], lane_id());
    }
  }

  // For a stage that threads read by themselves. compute-sanitizer does not count one lane's
  // arrival for the rest of its warp.
  __forceinline__ void release_own(int stage) { ptx::mbarrier_arrive(empty_[stage]); }

 private:
  uint64 full_[kStages];
  uint64 empty_[kStages];
};
