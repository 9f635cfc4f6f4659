#pragma once

// Merges the splits in a kernel of its own. A block takes a query, and a thread a column. The host
// defines `Element`.

#include "attention/merge.cuh"
#include "common/grid.cuh"

extern "C" __global__ void attention_reduce_splits(const __grid_constant__ Attention attention) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  float largest = largest_of_splits(attention, blockIdx.x, lane_id(), kWarpSize);
#pragma unroll
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, lanes));
  }
  merge_splits<1>(attention, blockIdx.x, largest, threadIdx.x, blockDim.x);
}
