#pragma once

// Each element of the target is added to by one thread, in the order of the indices, so there are
// no atomics and the bits are those of a plain loop. The source defines the element type `T`.

#include "indices.cuh"
#include "reducers.cuh"

// A thread for each line, for when there are many lines or few indices.
extern "C" __global__ __launch_bounds__(kThreads) void index_add_by_line(
    const IndexAddArguments arguments) {
  const int64 line = int64(blockIdx.x) * kThreads + threadIdx.x;
  const int64 outer = line / arguments.inner;
  const int64 inner = line % arguments.inner;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (outer >= arguments.outer) return;

#pragma unroll 1
  for (int64 position = 0; position < arguments.count; ++position) {
    const int64 index = load_index(arguments.indices, outer, position, inner);
    if (!check_index(arguments.indices, index)) continue;
    char* target = element_of(arguments.target, outer, index, inner);
    const T addend = load_pack<T>(element_of(arguments.source, outer, position, inner))[0];
    store(target, SumOf<T>::combine(load_pack<T>(target)[0], addend));
  }
}

// Indices that each lane has in flight, and rows that a warp adds at once.
constexpr int kScanned = 8;
constexpr int kBatch = 8;
constexpr int kColumnsPerLane = kOwnerColumns / 32;

struct Match {
  int64 position;
  int64 index;
};

// All of a batch's loads are in flight together, so a row that comes twice takes its earlier sum
// from registers.
__forceinline__ void add_batch(const IndexAddArguments& arguments, int64 outer, int64 first_column,
                               const Match* matches, int count) {
  const int columns = min(int64(arguments.columns), arguments.inner - first_column);
  Match batch[kBatch];
  T sums[kBatch][kColumnsPerLane];
  T addends[kBatch][kColumnsPerLane];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    batch[i] = matches[min(i, count - 1)];
#pragma unroll
    for (int j = 0; j < kColumnsPerLane; ++j) {
      const int64 column = first_column + min(int(threadIdx.x % 32) + 32 * j, columns - 1);
      sums[i][j] = load_pack<T>(element_of(arguments.target, outer, batch[i].index, column))[0];
      addends[i][j] =
          load_pack<T>(element_of(arguments.source, outer, batch[i].position, column))[0];
    }
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
#pragma unroll
    for (int j = 0; j < kColumnsPerLane; ++j) {
#pragma unroll
      for (int earlier = 0; earlier < i; ++earlier) {
        if (batch[earlier].index == batch[i].index) sums[i][j] = sums[earlier][j];
      }
      sums[i][j] = SumOf<T>::combine(sums[i][j], addends[i][j]);
      const int column = threadIdx.x % 32 + 32 * j;
      if (i < count && column < columns) {
        store(element_of(arguments.target, outer, batch[i].index, first_column + column),
              sums[i][j]);
      }
    }
  }
}

// A warp owns some columns of the target's rows whose indices end in its number. It reads all the
// indices and queues those that are its own, which needs neither a sort nor scratch memory.
extern "C" __global__ __launch_bounds__(kThreads) void index_add_by_owner(
    const __grid_constant__ IndexAddArguments arguments) {
  __shared__ Match queues[kThreads / 32][32 * kScanned + kBatch];
  Match* queue = queues[threadIdx.x / 32];
  const int lane = threadIdx.x % 32;
  const int64 warp = int64(blockIdx.x) * (kThreads / 32) + threadIdx.x / 32;
  const int64 tiles = ceil_div(arguments.inner, int64(arguments.columns));
  const int64 first_column = warp % tiles * arguments.columns;
  const int owner = warp / tiles % arguments.owners;
  const int64 outer = warp / tiles / arguments.owners;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (outer >= arguments.outer) return;

  int queued = 0;
#pragma unroll 1
  for (int64 first = 0; first < arguments.count; first += 32 * kScanned) {
    int64 indices[kScanned];
#pragma unroll
    for (int i = 0; i < kScanned; ++i) {
      const int64 position = min(first + 32 * i + lane, arguments.count - 1);
      indices[i] = load_index(arguments.indices, outer, position, first_column);
    }
#pragma unroll
    for (int i = 0; i < kScanned; ++i) {
      const int64 position = first + 32 * i + lane;
      const bool is_mine = (int(indices[i]) & (arguments.owners - 1)) == owner &&
                           position < arguments.count && check_index(arguments.indices, indices[i]);
      const uint32 lanes = __ballot_sync(~0u, is_mine);
      if (is_mine) queue[queued + __popc(lanes & ((1u << lane) - 1))] = {position, indices[i]};
      queued += __popc(lanes);
    }
    const bool is_last = first + 32 * kScanned >= arguments.count;
    if (queued < kBatch && !is_last) continue;
    __syncwarp();
#pragma unroll 1
    for (int done = 0; done < queued; done += kBatch) {
      add_batch(arguments, outer, first_column, queue + done, min(queued - done, kBatch));
    }
    queued = 0;
    __syncwarp();
  }
}
