#pragma once

// Merges the outputs that decoding leaves for the splits of the keys, in their order.

#include "attention/arguments.cuh"
#include "attention/softmax.cuh"

using namespace tenfuse::cuda::arguments;

// One column, or eight, of a query, whose splits' outputs have `pitch`. `query` counts over the
// batch and the heads too, and `largest` is the largest score of all its splits.
template <int kCount>
__forceinline__ void merge_splits(const Attention& attention, uint32 query, float largest,
                                  int column, uint32 pitch) {
  const int64 first = int64(query) * attention.splits;
  const float2* statistics = reinterpret_cast<const float2*>(attention.split_statistics) + first;
  const float* outputs = attention.split_outputs + first * pitch + column;
  float total = 0;
  Array<float, kCount> sums = {};
  constexpr int kAtOnce = kCount == 1 ? 16 : 8;
#pragma unroll 1
  for (int done = 0; done < attention.splits; done += kAtOnce) {
    Array<float2, kAtOnce> terms;
    Array<Array<float, kCount>, kAtOnce> values;
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const uint32 split = min(uint32(done + j), attention.splits - 1);
      terms[j] = statistics[split];
      const float* source = outputs + split * pitch;
      if constexpr (kCount == 1) {
        values[j] = {*source};
      } else {
        const uint4* words = reinterpret_cast<const uint4*>(source);
        values[j] = bit_cast<Array<float, kCount>>(Array<uint4, 2>{words[0], words[1]});
      }
    }
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const bool counts = done + j < attention.splits && terms[j].y != 0;
      const float scaled =
          __fmul_rn(terms[j].y, exp2_approximate((terms[j].x - largest) * float(kLog2E)));
      const float weight = counts ? scaled : 0;
      total += weight;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        // Else each load would wait behind a branch of its own.
        ptx::pin(values[j][i]);
        sums[i] = counts ? fmaf(weight, values[j][i], sums[i]) : sums[i];
      }
    }
  }
  const float factor = total == 0 ? 0 : 1 / total;

  const Strided& result = attention.results[0];
  const uint32 all_heads = query / attention.queries;
  Element* row = reinterpret_cast<Element*>(result.data) +
                 all_heads / attention.heads * result.batch +
                 all_heads % attention.heads * result.head + query % attention.queries * result.row;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (column + i < attention.value_width) row[column + i] = narrow<Element>(sums[i] * factor);
  }
  if (column == 0 && attention.statistics != nullptr) {
    reinterpret_cast<float2*>(attention.statistics)[query] = {largest, total};
  }
}

// Over the splits from `split` on, `step` apart.
__forceinline__ float largest_of_splits(const Attention& attention, uint32 query, int split,
                                        int step) {
  const float* statistics = attention.split_statistics + 2 * int64(query) * attention.splits;
  float largest = -infinity();
#pragma unroll 1
  for (; split < attention.splits; split += 16 * step) {
#pragma unroll
    for (int j = 0; j < 16; ++j)
      largest = fmaxf(largest, statistics[2 * min(uint32(split + j * step), attention.splits - 1)]);
  }
  return largest;
}
