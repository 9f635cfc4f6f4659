#pragma once

// Running sums or products. A team goes along its split of a line in rounds, in each of which a
// member takes one run of neighbouring elements. The source defines the element type `T` and
// `kProduct`.

#include "common/grid.cuh"
#include "common/pack.cuh"
#include "common/reducers.cuh"
#include "common/teams.cuh"

constexpr int kRun = 16 / sizeof(T);
constexpr T kIdentity = kProduct ? 1 : 0;

using Run = Array<T, kRun>;

__forceinline__ T combine(T earlier, T later) {
  return kProduct ? ExactOps::multiply(earlier, later) : ExactOps::add(earlier, later);
}

// Elements from `count` on are the identity.
__forceinline__ Run load_run(const char* address, int64 stride, bool packed, int count) {
  if (packed && count == kRun) return bit_cast<Run>(load_pack<T, kRun>(address));
  Run run;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    run[i] = i < count ? load_pack<T>(address + i * stride)[0] : kIdentity;
  }
  return run;
}

__forceinline__ void store_run(char* address, int64 stride, bool packed, int count,
                               const Run& run) {
  if (packed && count == kRun) return store_pack<T, kRun>(address, run);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (i < count) store(address + i * stride, run[i]);
  }
}

struct Prefix {
  // Of the members before this one.
  T before;
  T total;
};

// The whole block must call it.
__forceinline__ Prefix scan_team(const Teams& teams, T value) {
  __shared__ T totals[kThreads];
  const int spacing = 1 << teams.spacing_log2;
  const int span = spacing << teams.size_log2;
  // Each step joins two neighbouring groups of lanes.
  Prefix prefix = {kIdentity, value};
#pragma unroll 1
  for (int distance = spacing; distance < min(span, 32); distance *= 2) {
    const T other = shuffle_xor(prefix.total, distance);
    if (threadIdx.x & distance) prefix.before = combine(other, prefix.before);
    prefix.total = combine(other, prefix.total);
  }
  const int step = max(spacing, 32);
  if (span <= step) return prefix;

  totals[threadIdx.x] = prefix.total;
  __syncthreads();
  const int first = (threadIdx.x & -span) + (threadIdx.x & (step - 1));
  prefix.total = kIdentity;
#pragma unroll 1
  for (int other = first; other < first + span; other += step) {
    if (other == threadIdx.x) prefix.before = combine(prefix.total, prefix.before);
    prefix.total = combine(prefix.total, totals[other]);
  }
  __syncthreads();
  return prefix;
}

extern "C" __global__ __launch_bounds__(kThreads) void scan(
    const __grid_constant__ ScanArguments arguments) {
  const Teams& teams = arguments.teams;
  const Lines& input = arguments.input;
  const Lines& output = arguments.output;
  const Member me(teams);
  const int64 first = me.split * teams.split_extent;
  const int runs = min(teams.split_extent, teams.extent - first);
  const bool writes = output.data != nullptr;
  char* own_total = me.line_of(arguments.totals) + me.split * arguments.totals.stride;
  wait_for_earlier_kernels();
  let_next_kernel_start();

  T carry = kIdentity;
  if (writes && me.has_line && me.split > 0) {
    carry = load_pack<T>(own_total - arguments.totals.stride)[0];
  }
#pragma unroll 1
  for (int done = 0; done < runs; done += me.team_size) {
    const int64 position = (first + done + me.rank) * kRun;
    const bool has_run = me.has_line && done + me.rank < runs;
    const int count = has_run ? min(arguments.extent - position, int64(kRun)) : 0;
    Run run = load_run(me.line_of(input) + position * input.stride, input.stride,
                       arguments.packs_input, count);
#pragma unroll
    for (int i = 1; i < kRun; ++i) run[i] = combine(run[i - 1], run[i]);
    const Prefix prefix = scan_team(teams, run[kRun - 1]);
    if (writes) {
#pragma unroll
      for (T& value : run.items) value = combine(carry, combine(prefix.before, value));
      store_run(me.line_of(output) + position * output.stride, output.stride,
                arguments.packs_output, count, run);
    }
    carry = combine(carry, prefix.total);
  }
  if (!writes && me.has_line && me.rank == 0) store(own_total, carry);
}
