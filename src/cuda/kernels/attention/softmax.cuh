#pragma once

// The softmax of rows whose scores arrive a block at a time.

#include "common/activations.cuh"
#include "common/fragment.cuh"

__forceinline__ float infinity() { return __int_as_float(0x7f800000); }

// A weight is normally 2^(score * a - b), one FMA. Rounding `b` then moves all of a row's weights
// by a share of its largest score, which must stay well under the precision of `T`.
template <class T>
__forceinline__ bool is_too_large_to_fold(float largest) {
  return !kIsHalf<T> || fabsf(largest) > 256;
}

template <class Element>
struct OnlineSoftmax {
  PerRow<float> largest = {-infinity(), -infinity()};
  // This thread's share.
  PerRow<float> sum = {0, 0};

  // Turns `scores * scale` into weights, and returns what the earlier ones must be multiplied by.
  template <class Scores>
  __forceinline__ PerRow<float> update(Scores& scores, float scale) {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    PerRow<float> factors, shift, slope, offset;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float here = __fmul_rn(reduce_quad(scores.reduce_row(row, larger), larger), scale);
      const float before = largest[row];
      largest[row] = fmaxf(before, here);
      shift[row] = largest[row] == -infinity() ? 0 : largest[row];
      factors[row] = exp2_approximate((before - shift[row]) * float(kLog2E));
      slope[row] = scale * float(kLog2E);
      offset[row] = shift[row] * float(kLog2E);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!is_too_large_to_fold<Element>(shift[row])) continue;
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        if (Scores::row(i) == row) scores[i] = __fmul_rn(scores[i], scale) - shift[row];
      }
      slope[row] = kLog2E;
      offset[row] = 0;
    }
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      scores[i] = exp2_approximate(fmaf(scores[i], slope[Scores::row(i)], -offset[Scores::row(i)]));
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      sum[row] = fmaf(sum[row], factors[row], scores.reduce_row(row, add));
    }
    return factors;
  }

  __forceinline__ float total(int row) const { return reduce_quad(sum[row], add); }

 private:
  static __forceinline__ float add(float a, float b) { return a + b; }
};
