#pragma once

// A stable radix sort of each line's positions, a byte of the keys at a time from the lowest. A
// pass counts the digits of each tile, scans those counts, and moves each tile's elements to their
// places. The source defines the element type `T`.

#include "rows/sort_keys.cuh"

constexpr int kDigits = 256;
static_assert(kDigits == kThreads);
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kTile = kRadixTileBytes / sizeof(Key);
constexpr int kPerThread = kTile / kThreads;

// This block's part of a line. A warp has a run of it, and takes 32 neighbours at a time.
struct Tile {
  const RadixArguments& arguments;
  uint32 line = blockIdx.x / arguments.tiles;
  uint32 index = blockIdx.x - line * arguments.tiles;
  int64 outer = line / arguments.inner;
  int64 inner = line - outer * arguments.inner.value;
  int first = index * kTile;
  int size = min(arguments.extent - first, kTile);

  static __forceinline__ int place(int i) {
    return (threadIdx.x / kWarpSize * kPerThread + i) * kWarpSize + lane_id();
  }

  __forceinline__ char* at(const Lines& view, int position) const {
    return element_of(view, outer, position, inner);
  }

  // Places past the end have the highest key, and so stay last.
  __forceinline__ void load(Key (&keys)[kPerThread]) const {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i)
      keys[i] = load_pack<Key>(at(arguments.keys, first + min(place(i), size - 1)))[0];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (arguments.shift == 0) keys[i] = key_of(bit_cast<T>(keys[i]), arguments.descending);
      if (place(i) >= size) keys[i] = kHighestKey;
    }
  }

  __forceinline__ int digit_of(Key key) const {
    return (key ^ ~kHighestKey) >> arguments.shift & (kDigits - 1);
  }

  // That of the digit which is this thread's number.
  __forceinline__ int& count() const {
    return arguments.counts[(int64(line) * kDigits + threadIdx.x) * arguments.tiles + index];
  }
};

// The sum of the values of the threads before this one. The whole block calls it.
__forceinline__ int sum_before(int value) {
  __shared__ int totals[kWarps];
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_sync(~0u, sum, lane_id() - distance);
    if (lane_id() >= distance) sum += earlier;
  }
  if (lane_id() == kWarpSize - 1) totals[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  for (int warp = 0; warp < threadIdx.x / kWarpSize; ++warp) sum += totals[warp];
  __syncthreads();
  return sum - value;
}

extern "C" __global__ __launch_bounds__(kThreads) void count_digits(
    const __grid_constant__ RadixArguments arguments) {
  __shared__ int counts[kDigits];
  const Tile tile{arguments};
  counts[threadIdx.x] = 0;
  __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();

  Key keys[kPerThread];
  tile.load(keys);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (Tile::place(i) < tile.size) atomicAdd(&counts[tile.digit_of(keys[i])], 1);
  }
  __syncthreads();
  tile.count() = counts[threadIdx.x];
}

// A block turns one digit's counts along a line into the numbers that earlier tiles have.
extern "C" __global__ __launch_bounds__(kThreads) void scan_digits(
    const __grid_constant__ RadixArguments arguments) {
  int* const counts = arguments.counts + int64(blockIdx.x) * arguments.tiles;
  const int each = ceil_div(arguments.tiles, kThreads);
  const int first = threadIdx.x * each, last = min(first + each, arguments.tiles);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  int own = 0;
  for (int tile = first; tile < last; ++tile) own += counts[tile];
  int sum = sum_before(own);
  for (int tile = first; tile < last; ++tile) {
    const int count = counts[tile];
    counts[tile] = sum;
    sum += count;
  }
  if (threadIdx.x == kThreads - 1) arguments.totals[blockIdx.x] = sum;
}

// How many of the warp's elements so far have this digit. `counts` is the warp's own.
__forceinline__ int rank_in_warp(int digit, int* counts) {
  uint32 peers = ~0u;
#pragma unroll
  for (int bit = 1; bit < kDigits; bit *= 2) {
    const uint32 votes = __ballot_sync(~0u, digit & bit);
    peers &= digit & bit ? votes : ~votes;
  }
  const int earlier = counts[digit];
  const int before = __popc(peers & ((1u << lane_id()) - 1));
  __syncwarp();
  if (before == 0) counts[digit] = earlier + __popc(peers);
  __syncwarp();
  return earlier + before;
}

// The tile is sorted in shared memory first, so that each digit's elements are stored together.
extern "C" __global__ __launch_bounds__(kThreads) void move_by_digit(
    const __grid_constant__ RadixArguments arguments) {
  __shared__ Key sorted_keys[kTile];
  __shared__ int sorted_positions[kTile];
  __shared__ int counts[kWarps][kDigits];
  // From an element's place in the sorted tile to that in the line.
  __shared__ int distances[kDigits];
  const Tile tile{arguments};
  int* const own_counts = counts[threadIdx.x / kWarpSize];
  for (int warp = 0; warp < kWarps; ++warp) counts[warp][threadIdx.x] = 0;
  __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();

  Key keys[kPerThread];
  int positions[kPerThread], ranks[kPerThread];
  tile.load(keys);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    positions[i] = tile.first + min(Tile::place(i), tile.size - 1);
    if (arguments.shift > 0)
      positions[i] = load_pack<int>(tile.at(arguments.positions, positions[i]))[0];
  }
  const int in_earlier_tiles = tile.count();
  const int in_line = arguments.totals[int64(tile.line) * kDigits + threadIdx.x];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) ranks[i] = rank_in_warp(tile.digit_of(keys[i]), own_counts);
  __syncthreads();

  int in_tile = 0;
  for (int warp = 0; warp < kWarps; ++warp) in_tile += counts[warp][threadIdx.x];
  int start = sum_before(in_tile);
  distances[threadIdx.x] = sum_before(in_line) + in_earlier_tiles - start;
  for (int warp = 0; warp < kWarps; ++warp) {
    const int count = counts[warp][threadIdx.x];
    counts[warp][threadIdx.x] = start;
    start += count;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int place = own_counts[tile.digit_of(keys[i])] + ranks[i];
    sorted_keys[place] = keys[i];
    sorted_positions[place] = positions[i];
  }
  __syncthreads();

  const SortedRuns& to = arguments.to;
#pragma unroll 4
  for (int place = threadIdx.x; place < tile.size; place += kThreads) {
    const Key key = sorted_keys[place];
    const int rank = place + distances[tile.digit_of(key)];
    if (to.keys.data != nullptr) {
      store(tile.at(to.keys, rank), key);
      store(tile.at(to.positions, rank), sorted_positions[place]);
    } else if (rank < to.kept) {
      store(tile.at(to.positions, rank), int64(sorted_positions[place]));
    }
  }
}
