#pragma once

// A thread's share of the accumulators of its warp's 16 rows, as `mma.sync` and `wgmma` leave them.
// It has two rows, and in each the same pair of every eight columns. The four lanes of a quad make
// up whole rows.

#include "common/ptx.cuh"
#include "common/warp.cuh"

// Pair p is elements 2p and 2p + 1.
__forceinline__ int row_of_pair(int pair) { return lane_id() / 4 + pair % 2 * 8; }
__forceinline__ int column_of_pair(int pair) { return lane_id() % 4 * 2 + pair / 2 * 8; }

// A value for each of a thread's two rows.
template <class T>
using PerRow = Array<T, 2>;

// Combines the shares of a row that a quad's lanes hold.
template <class T, class Combine>
__forceinline__ T reduce_quad(T value, const Combine& combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}

// The A operand of an MMA in half precision, in slices of 16 along K.
template <int kDepth>
struct OperandFragment {
  Array<uint32, 4> slices[kDepth / 16];

  __forceinline__ void pin() {
#pragma unroll
    for (int i = 0; i < kDepth / 4; ++i) ptx::pin(slices[i / 4][i % 4]);
  }
};

template <class T, int kColumns>
struct Fragment : Array<T, kColumns / 2> {
  static constexpr int kSize = kColumns / 2;

  // Which of the thread's two rows element `i` is in, and its column less `column_of_pair(0)`.
  static constexpr int row(int i) { return i / 2 % 2; }
  static constexpr int column(int i) { return i / 4 * 8 + i % 2; }

  // Stands between an asynchronous MMA and any other use of its registers.
  __forceinline__ void pin() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) ptx::pin((*this)[i]);
  }

  // Over this thread's share of a row, in two chains so that each hides the other's latency.
  template <class Combine>
  __forceinline__ T reduce_row(int row, const Combine& combine) const {
    Array<T, 2> chains = {(*this)[2 * row], (*this)[2 * row + 1]};
#pragma unroll
    for (int i = 4 + 2 * row; i < kSize; i += 4) {
      chains = {combine(chains[0], (*this)[i]), combine(chains[1], (*this)[i + 1])};
    }
    return combine(chains[0], chains[1]);
  }

  __forceinline__ void scale_rows(const PerRow<T>& factors) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) (*this)[i] *= factors[row(i)];
  }

  // As the A operand of an MMA on `Element`, whose K runs along these columns.
  template <class Element>
  __forceinline__ auto as_operand() const {
    if constexpr (kIsHalf<Element>) {
      OperandFragment<kColumns> operand;
#pragma unroll
      for (int i = 0; i < kSize; i += 2) {
        operand.slices[i / 8][i / 2 % 4] = narrow_pair<Element>((*this)[i], (*this)[i + 1]);
      }
      return operand;
    } else {
      return *this;
    }
  }
};
