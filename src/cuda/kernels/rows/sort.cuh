#pragma once

// A stable merge sort of each line's positions. Blocks sort tiles in shared memory, and each later
// launch merges neighbouring runs. The source defines the element type `T`.

#include "rows/sort_keys.cuh"

// One of the `places` that each line has.
struct Place {
  bool has_line;
  int64 outer;
  int64 inner;
  int64 index;

  __forceinline__ Place(const SortArguments& arguments, int64 place) {
    const int64 line = place / arguments.places;
    has_line = line < arguments.lines;
    outer = line / arguments.inner;
    inner = line - outer * arguments.inner.value;
    index = place - line * arguments.places.value;
  }

  __forceinline__ char* at(const Lines& view, int64 position) const {
    return element_of(view, outer, position, inner);
  }
};

// Makes an element number `rank` of the run that starts at `start`.
__forceinline__ void put(const SortedRuns& runs, const Place& place, int64 start, int64 rank,
                         Key key, int64 position) {
  if (rank >= runs.kept) return;
  if (runs.keys.data != nullptr) store(place.at(runs.keys, start + rank), key);
  store(place.at(runs.positions, start + rank), position);
}

struct Tile {
  Key keys[kSortTile];
  // Where in the tile each key came from. That settles ties, which makes the sort stable.
  int origins[kSortTile];

  // Sorts each pair of places that differ by the bits of `flip`, the highest of which is `half`.
  __forceinline__ void exchange(int half, int flip) {
#pragma unroll
    for (int first = 0; first < kSortTile / 2; first += kThreads) {
      const int pair = first + threadIdx.x;
      const int low = pair + (pair & -half);
      const int high = low ^ flip;
      const Key keys_were[] = {keys[low], keys[high]};
      const int origins_were[] = {origins[low], origins[high]};
      if (keys_were[0] > keys_were[1] ||
          (keys_were[0] == keys_were[1] && origins_were[0] > origins_were[1])) {
        keys[low] = keys_were[1];
        keys[high] = keys_were[0];
        origins[low] = origins_were[1];
        origins[high] = origins_were[0];
      }
    }
    __syncthreads();
  }
};

// A bitonic sort. A tile holds several short lines, or a part of a long one; the places past a
// line's end stay last.
extern "C" __global__ __launch_bounds__(kThreads) void sort_tiles(
    const __grid_constant__ SortArguments arguments) {
  __shared__ Tile tile;
  const int width = 1 << arguments.to.width_log2;
  const int64 first = int64(blockIdx.x) * kSortTile;
  wait_for_earlier_kernels();
  let_next_kernel_start();

  for (int i = threadIdx.x; i < kSortTile; i += kThreads) {
    const Place place(arguments, first + i);
    tile.origins[i] = i;
    tile.keys[i] = kHighestKey;
    if (place.has_line && place.index < arguments.extent) {
      tile.keys[i] =
          key_of(load_pack<T>(place.at(arguments.input, place.index))[0], arguments.descending);
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int sorted = 1; sorted < width; sorted *= 2) {
    tile.exchange(sorted, 2 * sorted - 1);
#pragma unroll 1
    for (int half = sorted / 2; half > 0; half /= 2) tile.exchange(half, half);
  }
  for (int i = threadIdx.x; i < kSortTile; i += kThreads) {
    const Place place(arguments, first + i);
    if (!place.has_line || place.index >= arguments.extent) continue;
    const int rank = i & (width - 1);
    const int64 start = place.index - rank;
    put(arguments.to, place, start, rank, tile.keys[i], start + (tile.origins[i] & (width - 1)));
  }
}

// An element's rank in the merged run is that in its own, plus the number in the other run that go
// before it. Neighbouring threads search nearly the same path, so the cache serves most steps.
extern "C" __global__ __launch_bounds__(kThreads) void merge_runs(
    const __grid_constant__ SortArguments arguments) {
  const SortedRuns& from = arguments.from;
  const Place place(arguments, int64(blockIdx.x) * kThreads + threadIdx.x);
  const int64 run = place.index / arguments.kept;
  const int64 rank = place.index - run * from.kept;
  const int64 own = (run << from.width_log2) + rank;
  const int64 other = (run ^ 1) << from.width_log2;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (!place.has_line || own >= arguments.extent) return;

  const Key key = load_pack<Key>(place.at(from.keys, own))[0];
  const int64 position = load_pack<int64>(place.at(from.positions, own))[0];
  int64 before = 0;
  for (int64 end = min(from.kept, arguments.extent - other); before < end;) {
    const int64 middle = (before + end) >> 1;
    const Key rival = load_pack<Key>(place.at(from.keys, other + middle))[0];
    if (rival < key || (rival == key && other < own)) {
      before = middle + 1;
    } else {
      end = middle;
    }
  }
  put(arguments.to, place, (run & ~1ll) << from.width_log2, rank + before, key, position);
}
