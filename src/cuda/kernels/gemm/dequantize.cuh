#pragma once

// A thread dequantizes eight weights. The host defines `Format`, and `Element` for the values.

#include "common/block_reader.cuh"
#include "common/grid.cuh"

extern "C" __global__ void dequantize(const uint8* blocks, Element* values, int64 count) {
  struct alignas(16) Eight {
    Element items[8];
  };
  const uint64 first = 8 * (uint64(blockIdx.x) * blockDim.x + threadIdx.x);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (first >= count) return;
  const BlockReader<Format> reader(blocks + first / Format::kSize * Format::kBytes);
  Eight eight;
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const float2 pair = reader.pair(first % Format::kSize, i);
    eight.items[i] = narrow<Element>(pair.x);
    eight.items[i + 1] = narrow<Element>(pair.y);
  }
  *reinterpret_cast<Eight*>(values + first) = eight;
}
