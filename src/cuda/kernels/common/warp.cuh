#pragma once

#include "common/meta.cuh"

constexpr int kWarpSize = 32;

__forceinline__ int lane_id() { return threadIdx.x % kWarpSize; }

// A value that the whole warp agrees on. After a shuffle the compiler keeps it in a uniform
// register, where it would otherwise read a special register again in every step.
__forceinline__ uint32 warp_uniform(uint32 value) { return __shfl_sync(~0u, value, 0); }

template <class Value>
__forceinline__ Value shuffle_xor(const Value& value, int distance) {
  auto words = bit_cast<Array<uint32, sizeof(Value) / 4>>(value);
#pragma unroll
  for (uint32& word : words.items) word = __shfl_xor_sync(~0u, word, distance);
  return bit_cast<Value>(words);
}
