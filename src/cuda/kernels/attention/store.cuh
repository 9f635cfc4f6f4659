#pragma once

// Writes a fragment's rows straight from registers, which leaves shared memory to the operands.

#include "common/fragment.cuh"

// Lane t of each quad gives its word j to lane j, as word t.
__forceinline__ void transpose_quad(Array<uint32, 4>& words) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_upper = (lane_id() & bit) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & bit) != 0) continue;
      const uint32 got = __shfl_xor_sync(~0u, is_upper ? words[i] : words[i | bit], bit);
      words[i] = is_upper ? got : words[i];
      words[i | bit] = is_upper ? words[i | bit] : got;
    }
  }
}

// Writes `width` columns of one of a thread's rows, times `factor`, unless `target` is null. A
// factor of 0 gives zeros whatever the sums are. With `kAligned`, the row starts and ends on 16
// bytes.
template <bool kAligned, class T, int kWidth>
__forceinline__ void store_row(const Fragment<float, kWidth>& sums, int row, float factor,
                               T* target, int width) {
  if (target == nullptr) width = 0;
  if constexpr (kAligned && kIsHalf<T>) {
#pragma unroll
    for (int first = 0; first < kWidth; first += 32) {
      Array<uint32, 4> words;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = first / 2 + 4 * j + 2 * row;
        words[j] = factor == 0 ? 0 : narrow_pair<T>(sums[i] * factor, sums[i + 1] * factor);
      }
      transpose_quad(words);
      const int column = first + lane_id() % 4 * 8;
      if (column < width) *reinterpret_cast<uint4*>(target + column) = bit_cast<uint4>(words);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      const int column = column_of_pair(0) + sums.column(i);
      if (sums.row(i) == row && column < width) {
        target[column] = narrow<T>(factor == 0 ? 0 : sums[i] * factor);
      }
    }
  }
}
