#pragma once

// Each element of the target is added to by one thread, in the order of the indices, so there are
// no atomics and the bits are those of a plain loop. The source defines the element type `T`.

#include "common/reducers.cuh"
#include "rows/indices.cuh"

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

constexpr int kWarps = kThreads / 32;
// A block sorts this many indices out to its warps at a time.
constexpr int kChunk = 8192;
// Indices that a thread has in flight, and rows that a warp adds at once.
constexpr int kScanned = 8;
constexpr int kBatch = 8;
constexpr int kColumnsPerLane = kOwnerColumns / 32;

// The columns that a block works on. They share their indices.
struct Strip {
  int64 outer;
  int64 first_column;
  int columns;
};

// Lane i of a warp holds the position of the i-th index that waits to be added.
struct Queue {
  int64 position = 0;
  int size = 0;
};

// Adds the queue's entries from `first` on, whose lanes hold their rows' addresses. All the loads
// are in flight together, so a row that comes twice takes its earlier sum from registers.
__forceinline__ void add_batch(const IndexAddArguments& arguments, const Strip& strip, int64 target,
                               int64 source, int first, int size) {
  char* targets[kBatch];
  T sums[kBatch][kColumnsPerLane];
  T addends[kBatch][kColumnsPerLane];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int entry = min(first + i, size - 1);
    targets[i] = reinterpret_cast<char*>(__shfl_sync(~0u, target, entry));
    const char* addend = reinterpret_cast<char*>(__shfl_sync(~0u, source, entry));
#pragma unroll
    for (int j = 0; j < kColumnsPerLane; ++j) {
      const int column = min(int(threadIdx.x % 32) + 32 * j, strip.columns - 1);
      sums[i][j] = load_pack<T>(targets[i] + column * arguments.target.inner_stride)[0];
      addends[i][j] = load_pack<T>(addend + column * arguments.source.inner_stride)[0];
    }
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
#pragma unroll
    for (int j = 0; j < kColumnsPerLane; ++j) {
#pragma unroll
      for (int earlier = 0; earlier < i; ++earlier) {
        if (targets[earlier] == targets[i]) sums[i][j] = sums[earlier][j];
      }
      sums[i][j] = SumOf<T>::combine(sums[i][j], addends[i][j]);
      const int column = threadIdx.x % 32 + 32 * j;
      if (first + i < size && column < strip.columns) {
        store(targets[i] + column * arguments.target.inner_stride, sums[i][j]);
      }
    }
  }
}

__forceinline__ void drain(const IndexAddArguments& arguments, const Strip& strip, Queue& queue) {
  const auto address = [&](const Lines& view, int64 row) {
    return reinterpret_cast<int64>(element_of(view, strip.outer, row, strip.first_column));
  };
  const int64 index =
      load_index(arguments.indices, strip.outer, queue.position, strip.first_column);
  const int64 target = address(arguments.target, index);
  const int64 source = address(arguments.source, queue.position);
#pragma unroll 1
  for (int first = 0; first < queue.size; first += kBatch) {
    add_batch(arguments, strip, target, source, first, queue.size);
  }
  queue.size = 0;
}

// Sets a bit for each of the chunk's indices that is this block's, among its owner's marks.
__forceinline__ void mark_chunk(const IndexAddArguments& arguments, const Strip& strip, int group,
                                int64 chunk, int size, uint32 (&marks)[kWarps][kChunk / 32]) {
#pragma unroll 1
  for (int first = threadIdx.x; first < size; first += kScanned * kThreads) {
    int64 indices[kScanned];
#pragma unroll
    for (int i = 0; i < kScanned; ++i) {
      const int64 position = chunk + min(first + i * kThreads, size - 1);
      indices[i] = load_index(arguments.indices, strip.outer, position, strip.first_column);
    }
#pragma unroll
    for (int i = 0; i < kScanned; ++i) {
      const int entry = first + i * kThreads;
      const uint32 ending = indices[i];
      if ((ending & (arguments.groups - 1)) == group && entry < size &&
          check_index(arguments.indices, indices[i])) {
        atomicOr(&marks[ending >> (__ffs(arguments.groups) - 1) & (kWarps - 1)][entry / 32],
                 1u << entry % 32);
      }
    }
  }
}

// Queues the positions that a warp's `marks` stand for, in order.
__forceinline__ void take_marks(const IndexAddArguments& arguments, const Strip& strip, int64 chunk,
                                const uint32* marks, Queue& queue) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int first_word = 0; first_word < kChunk / 32; first_word += 32) {
    for (uint32 words = __ballot_sync(~0u, marks[first_word + lane] != 0); words != 0;
         words &= words - 1) {
      const int word = first_word + __ffs(words) - 1;
      for (uint32 bits = marks[word]; bits != 0; bits &= bits - 1) {
        if (lane == queue.size) queue.position = chunk + 32 * word + __ffs(bits) - 1;
        if (++queue.size == 32) drain(arguments, strip, queue);
      }
    }
  }
}

// Each row of a strip belongs to one warp: the lowest bits of its index name a block, and the next
// a warp of that. Every block reads all the indices, which needs neither a sort nor scratch memory.
extern "C" __global__ __launch_bounds__(kThreads, 1) void index_add_by_owner(
    const __grid_constant__ IndexAddArguments arguments) {
  __shared__ uint32 marks[kWarps][kChunk / 32];
  const uint32 strips = ceil_div(arguments.inner, int64(arguments.columns));
  const int64 first_column = int64(blockIdx.x % strips) * arguments.columns;
  const int group = blockIdx.x / strips % arguments.groups;
  const Strip strip = {blockIdx.x / strips / arguments.groups, first_column,
                       int(min(int64(arguments.columns), arguments.inner - first_column))};
  uint32* own_marks = marks[threadIdx.x / 32];
  wait_for_earlier_kernels();
  let_next_kernel_start();

  Queue queue;
#pragma unroll 1
  for (int64 chunk = 0; chunk < arguments.count; chunk += kChunk) {
    __syncwarp();
    for (int word = threadIdx.x % 32; word < kChunk / 32; word += 32) own_marks[word] = 0;
    __syncthreads();
    mark_chunk(arguments, strip, group, chunk, min(arguments.count - chunk, int64(kChunk)), marks);
    __syncthreads();
    take_marks(arguments, strip, chunk, own_marks, queue);
  }
  drain(arguments, strip, queue);
}
