#pragma once

// Merges the outputs that decoding leaves for the splits of the keys, in their order. A block takes
// a query, and a thread a column. The host defines `Element`.

#include "attention/arguments.cuh"
#include "attention/softmax.cuh"
#include "common/grid.cuh"

using namespace tenfuse::cuda::arguments;

extern "C" __global__ void attention_reduce_splits(const __grid_constant__ Attention attention) {
  const int64 first = int64(blockIdx.x) * attention.splits;
  const float2* statistics = reinterpret_cast<const float2*>(attention.split_statistics) + first;
  const int column = min(int(threadIdx.x), attention.value_width - 1);
  const float* outputs = attention.split_outputs + first * attention.value_width + column;
  wait_for_earlier_kernels();
  let_next_kernel_start();

  float largest = -infinity();
  for (int split = lane_id(); split < attention.splits; split += kWarpSize) {
    largest = fmaxf(largest, statistics[split].x);
  }
#pragma unroll
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, lanes));
  }
  float total = 0, sum = 0;
#pragma unroll 16
  for (int split = 0; split < attention.splits; ++split) {
    const auto [split_largest, split_total] = statistics[split];
    const float output = outputs[int64(split) * attention.value_width];
    const float weight = split_total * exp2_approximate((split_largest - largest) * float(kLog2E));
    total += split_total == 0 ? 0 : weight;
    sum = split_total == 0 ? sum : fmaf(weight, output, sum);
  }

  const Strided& result = attention.results[0];
  const uint32 all_heads = blockIdx.x / attention.queries;
  Element* row =
      reinterpret_cast<Element*>(result.data) + all_heads / attention.heads * result.batch +
      all_heads % attention.heads * result.head + blockIdx.x % attention.queries * result.row;
  if (threadIdx.x == column) row[column] = narrow<Element>(total == 0 ? 0 : sum / total);
  if (threadIdx.x == 0 && attention.statistics != nullptr) {
    reinterpret_cast<float2*>(attention.statistics)[blockIdx.x] = {largest, total};
  }
}
