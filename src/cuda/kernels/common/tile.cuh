#pragma once

// A matrix in shared memory, swizzled as TMA writes it and as `wgmma` reads it. `ldmatrix` finds no
// bank conflict in it either.

#include "common/ptx.cuh"
#include "common/warp.cuh"

// Where `byte` of `line` lies among lines of 32, 64 or 128 bytes.
template <int kLineBytes>
__forceinline__ int swizzled_offset(int line, int byte) {
  return line * kLineBytes + (byte ^ line * kLineBytes / 128 % (kLineBytes / 16) * 16);
}

// `kLines` of `kExtent` contiguous elements, cut into strips of at most 128 bytes. A half-used
// strip is held whole, since a short line costs TMA as much as a full one.
template <class T, int kLines, int kExtent>
struct alignas(1024) SwizzledTile {
  static constexpr int kLineBytes = kExtent * sizeof(T) < 128 ? kExtent * sizeof(T) : 128;
  static constexpr int kStripExtent = kLineBytes / sizeof(T);
  static constexpr int kStrips = ceil_div(kExtent, kStripExtent);
  static constexpr int kStripBytes = kLines * kLineBytes;

  char bytes[kStrips * kStripBytes];

  static __forceinline__ int offset(uint32 line, uint32 element) {
    return element / kStripExtent * kStripBytes +
           swizzled_offset<kLineBytes>(line, element % kStripExtent * sizeof(T));
  }

  __forceinline__ uint32 address(int line, int element) const {
    return ptx::shared_address(bytes) + offset(line, element);
  }

  // An address, moved on by a line and an element that share no bit with its own. For constants
  // that is one instruction at most.
  static __forceinline__ uint32 moved(uint32 address, int line, int element) {
    return (address ^ (offset(line, element) & 0x70)) + (offset(line, element) & ~0x70);
  }

  template <class Word>
  __forceinline__ const Word& at(int line, int element) const {
    return *reinterpret_cast<const Word*>(bytes + offset(line, element));
  }
};
