#pragma once

// How TMA fills a SwizzledTile, and how `wgmma` finds its operands there.

#include "common/fragment.cuh"
#include "common/tile.cuh"
#include "sm90/ptx.cuh"

constexpr int kWarpgroupSize = 128;

// Aligned for a SwizzledTile, and at an address that stays in a uniform register.
__forceinline__ char* dynamic_shared_memory() {
  extern __shared__ __align__(1024) char declared[];
  return static_cast<char*>(__cvta_shared_to_generic(warp_uniform(ptx::shared_address(declared))));
}

// Loads the lines from `line` on, of the tile that starts at `first`. A box of `map` is one strip
// wide, and says how many lines those are.
template <bool kMulticast = false, class Tile>
__forceinline__ void tma_load(Tile& tile, const TensorMap& map, ptx::Coordinates first,
                              uint64& barrier, int line = 0, uint16 ranks = 0) {
  const uint32 target = ptx::shared_address(tile.bytes) + line * Tile::kLineBytes;
#pragma unroll
  for (int strip = 0; strip < Tile::kStrips; ++strip) {
    ptx::tma_load<kMulticast>(
        target + strip * Tile::kStripBytes, map,
        {first.x + strip * Tile::kStripExtent, first.y + line, first.z, first.w}, barrier, ranks);
  }
}

// The operand that starts at `row` of M or N, a multiple of 64, in a slice of 32 bytes of K. The
// lines of a K-major one run along K.
template <bool kKMajor, class T, int kLines, int kExtent>
__forceinline__ uint64 wgmma_descriptor(const SwizzledTile<T, kLines, kExtent>& tile, int row,
                                        int slice) {
  using Tile = SwizzledTile<T, kLines, kExtent>;
  constexpr int kLineBytes = Tile::kLineBytes;
  const uint32 address = ptx::shared_address(tile.bytes);
  if constexpr (kKMajor) {
    const int along = 32 * slice / kLineBytes * Tile::kStripBytes + 32 * slice % kLineBytes;
    return ptx::matrix_descriptor<kLineBytes>(address, row * kLineBytes + along);
  } else {
    return ptx::matrix_descriptor<kLineBytes, Tile::kStripBytes>(
        address, (row * kLines + slice * (32 / sizeof(T)) * Tile::kStripExtent) * sizeof(T));
  }
}
