#pragma once

// Which tiles a persistent block works on. A kernel numbers its tiles, and stops at the first
// number that is too large.

#include "common/warp.cuh"

// Clusters take tiles in turn, which suits tiles of equal cost.
template <int kClusterSize = 1>
struct StaticScheduler {
  // This block's place in its cluster.
  static __forceinline__ int rank() { return blockIdx.x % kClusterSize; }

  static __forceinline__ uint32 tile(int turn) {
    return blockIdx.x / kClusterSize + turn * (gridDim.x / kClusterSize);
  }
};

// After its first tile, a block takes the lowest that none has taken.
struct DynamicScheduler {
  // Zero at the launch. Without it, blocks take tiles in turn.
  uint32* taken;

  static __forceinline__ uint32 first() { return blockIdx.x; }

  // By a whole warp.
  __forceinline__ uint32 after(uint32 tile) const {
    if (taken != nullptr) tile = warp_uniform(lane_id() == 0 ? atomicAdd(taken, 1) : 0);
    return tile + gridDim.x;
  }
};
