#pragma once

// What the host writes a quantized `Format` with. core/block_layout.hpp says what it all means.

#include "common/meta.cuh"

template <int kOffset, int kBitCount, int kRunLength>
struct BitField {
  static constexpr int kBits = kBitCount;
  static constexpr int kRun = kRunLength;
  static constexpr uint32 kPeriod = kBits == 0 ? 1 : kRun * 8 / kBits;
  static constexpr uint32 kMask = (1 << kBits) - 1;

  static constexpr int byte_of(uint32 weight) {
    return kOffset + weight / kPeriod * kRun + weight % kRun;
  }
  static constexpr int shift_of(uint32 weight) { return weight % kPeriod / kRun * kBits; }
};

enum class Levels { Offset, Signed, E2M1 };
enum class BlockScale { Float16, Exponent };
enum class GroupScales { None, Int8, SixBitsWithMinima };
