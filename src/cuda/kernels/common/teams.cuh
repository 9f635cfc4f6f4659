#pragma once

// The device's side of `Teams`: where a thread works, and how a team combines its members' values.
// The order of combination depends on the team's shape alone.

#include "common/arguments.cuh"
#include "common/warp.cuh"

using namespace tenfuse::cuda::arguments;

__forceinline__ int64 operator/(int64 number, const Divisor& divisor) {
  return (__umul64hi(number, divisor.multiplier) + number) >> divisor.shift;
}

__forceinline__ char* element_of(const Lines& view, int64 outer, int64 position, int64 inner) {
  return view.data + outer * view.outer_stride + position * view.stride + inner * view.inner_stride;
}

// This thread's place.
struct Member {
  // A thread past the last line touches no memory, but still takes part in barriers.
  bool has_line;
  int64 outer;
  int64 inner;
  uint32 split;
  int rank;
  int team_size;

  __forceinline__ explicit Member(const Teams& teams) {
    const uint32 neighbour = threadIdx.x & ((1 << teams.spacing_log2) - 1);
    const uint32 above = threadIdx.x >> teams.spacing_log2;
    const uint32 tile = teams.splits == 1 ? blockIdx.x : blockIdx.x / teams.splits;
    const int64 line = int64(tile) * (blockDim.x >> teams.size_log2) +
                       (above >> teams.size_log2 << teams.spacing_log2) + neighbour;
    has_line = line < teams.lines;
    outer = line / teams.inner;
    inner = line - outer * teams.inner.value;
    split = blockIdx.x - tile * teams.splits;
    team_size = 1 << teams.size_log2;
    rank = above & (team_size - 1);
  }

  __forceinline__ char* line_of(const Lines& view) const {
    return view.data + outer * view.outer_stride + inner * view.inner_stride;
  }
};

// Combines the lanes whose indices differ only in the bits from `spacing` up to `span`.
template <class Reducer, class Value>
__forceinline__ Value combine_lanes(Value value, int spacing, int span) {
#pragma unroll 1
  for (int distance = spacing; distance < min(span, 32); distance *= 2) {
    value = Reducer::combine(value, shuffle_xor(value, distance));
  }
  return value;
}

// Combines `read(0)`, ..., `read(count - 1)`, which a team's members in this warp share out.
template <class Reducer, class Read>
__forceinline__ auto combine_shared(const Teams& teams, int count, const Read& read) {
  const int spacing = 1 << teams.spacing_log2;
  auto value = Reducer::identity();
#pragma unroll 1
  for (int i = threadIdx.x % 32 >> teams.spacing_log2; i < count;
       i += max(32 >> teams.spacing_log2, 1)) {
    value = Reducer::combine(value, read(i));
  }
  return combine_lanes<Reducer>(value, spacing, 32);
}

// Gives every member the team's total. The whole block must call it, and pass a barrier before it
// calls it again.
template <class Reducer, int kMaxThreads, class Value>
__forceinline__ Value combine_team(const Teams& teams, Value value) {
  __shared__ Value values[kMaxThreads];
  const int spacing = 1 << teams.spacing_log2;
  const int span = spacing << teams.size_log2;
  value = combine_lanes<Reducer>(value, spacing, span);
  const int step = max(spacing, 32);
  if (span <= step) return value;

  values[threadIdx.x] = value;
  __syncthreads();
  const Value* first = values + (threadIdx.x & -span) + (threadIdx.x & (step - 1));
  return combine_shared<Reducer>(teams, span >> max(teams.spacing_log2, 5),
                                 [&](int i) { return first[i * step]; });
}
