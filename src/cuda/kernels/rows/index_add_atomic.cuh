#pragma once

// `index_add` for integers, whose atomic additions commute. The source defines their type, `T`.
//
// A block gathers its additions in a direct-mapped cache in shared memory, where each slot belongs
// to the first element of the target that asks for it. So few targets, or frequent ones, cost one
// addition in global memory for each block.

#include "rows/indices.cuh"

using Bits = Conditional<sizeof(T) == 8, uint64, uint32>;

constexpr int kSlots = 2048;
constexpr int kInFlight = 8;

struct Cache {
  // 0 for a free slot, else 1 more than its element's offset divided by `kSlots`.
  uint32 tags[kSlots];
  // Shared memory adds only 32 bits at once.
  uint32 low[kSlots];
  uint32 high[kSlots];

  __forceinline__ void add(Bits* target, uint64 offset, Bits addend) {
    const uint32 slot = offset % kSlots, tag = offset / kSlots + 1;
    uint32 owner = *static_cast<volatile uint32*>(&tags[slot]);
    if (owner == 0) owner = atomicCAS(&tags[slot], 0u, tag);
    if (owner != 0 && owner != tag) {
      atomicAdd(target + offset, addend);
      return;
    }
    const uint32 before = atomicAdd(&low[slot], uint32(addend));
    const uint32 above = (uint64(addend) + before) >> 32;
    if (sizeof(T) == 8 && above != 0) atomicAdd(&high[slot], above);
  }
};

extern "C" __global__ __launch_bounds__(kThreads) void index_add_atomic(
    const __grid_constant__ AtomicAddArguments arguments) {
  __shared__ Cache cache;
  for (int slot = threadIdx.x; slot < kSlots; slot += kThreads)
    cache.tags[slot] = cache.low[slot] = cache.high[slot] = 0;
  __syncthreads();
  const int64 start = blockIdx.x * arguments.elements_per_block;
  const int64 end = min(start + arguments.elements_per_block, arguments.elements);
  Bits* const target = reinterpret_cast<Bits*>(arguments.target.data);
  wait_for_earlier_kernels();
  let_next_kernel_start();

#pragma unroll 1
  for (int64 first = start + threadIdx.x; first < end; first += kInFlight * kThreads) {
    int64 indices[kInFlight];
    char* lines[kInFlight];
    Bits addends[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64 element = min(first + i * kThreads, end - 1);
      const int64 row = element / arguments.inner, outer = row / arguments.count;
      const int64 inner = element - row * arguments.inner.value;
      const int64 position = row - outer * arguments.count.value;
      indices[i] = load_index(arguments.indices, outer, position, inner);
      addends[i] = load_pack<T>(element_of(arguments.source, outer, position, inner))[0];
      lines[i] = element_of(arguments.target, outer, 0, inner);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads >= end || !check_index(arguments.indices, indices[i])) continue;
      const char* address = lines[i] + indices[i] * arguments.target.stride;
      cache.add(target, uint64(address - arguments.target.data) / sizeof(T), addends[i]);
    }
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < kSlots; slot += kThreads) {
    if (cache.tags[slot] == 0) continue;
    atomicAdd(target + uint64(cache.tags[slot] - 1) * kSlots + slot,
              Bits(uint64(cache.high[slot]) << 32 | cache.low[slot]));
  }
}
