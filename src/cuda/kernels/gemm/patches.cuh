#pragma once

// An implicit GEMM's A or B has no memory. Each of its lines is the patch of one window, and its
// batch strides count patches.

#include "conv/windows.cuh"
#include "gemm/problem.cuh"

constexpr bool kHasPatches = Problem::kPatchesA || Problem::kPatchesB;

// Where a tile's matrix of patches starts.
struct FirstPatch {
  int window, channel;

  template <class Tile>
  __forceinline__ FirstPatch(const Gemm& gemm, const Windows& windows, const Tile& tile) {
    const int patch = tile.batch_offset(Problem::kPatchesA ? gemm.a() : gemm.b());
    const auto [group, first] = divide(patch, windows.windows);
    window = first;
    channel = group * windows.channels.value;
  }
};
