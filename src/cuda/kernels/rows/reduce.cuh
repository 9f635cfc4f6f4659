#pragma once

// Reduces each split of each line to one value: a result if the line has one split, else a
// `Reducer::Value` for another pass.
//
// The source defines `Reducer`, the types `In` and `Out`, the elements in a load, `kWidth`, and the
// loads in flight, `kUnroll`. With `kAcross` a load's elements belong to neighbouring lines, else
// to one. Sizes count whole loads.

#include "common/grid.cuh"
#include "common/pack.cuh"
#include "common/teams.cuh"

constexpr int kLines = kAcross ? kWidth : 1;

using Totals = Several<Reducer, kLines>;

__forceinline__ void take(Totals::Value& total, const Pack<In, kWidth>& pack, int64 position) {
  if constexpr (kAcross) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      total[i] = append<Reducer>(total[i], Reducer::lift(pack[i], position));
  } else {
    Reducer::Value value = Reducer::lift(pack[0], position * kWidth);
#pragma unroll
    for (int i = 1; i < kWidth; ++i) {
      value = append<Reducer>(value, Reducer::lift(pack[i], position * kWidth + i));
    }
    total[0] = append<Reducer>(total[0], value);
  }
}

__forceinline__ Totals::Value reduce_share(const Teams& teams, const Member& me,
                                           const Lines& input) {
  const int64 first = me.split * teams.split_extent + me.rank;
  const int count = me.has_line ? min(teams.split_extent - me.rank, teams.extent - first) : 0;
  const int64 step = input.stride * me.team_size;
  const char* address = me.line_of(input) + first * input.stride;

  Totals::Value total = Totals::identity();
#pragma unroll 1
  for (int done = 0; done < count; done += kUnroll * me.team_size) {
    Pack<In, kWidth> packs[kUnroll] = {};
#pragma unroll
    for (int i = 0; i < kUnroll; ++i, address += step) {
      if (done + i * me.team_size < count) packs[i] = load_pack<In, kWidth>(address);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int offset = done + i * me.team_size;
      if (offset < count) take(total, packs[i], first + offset);
    }
  }
  return total;
}

extern "C" __global__ __launch_bounds__(kThreads) void reduce(const Teams teams, const Lines input,
                                                              char* const output) {
  const Member me(teams);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const Totals::Value total = combine_team<Totals, kThreads>(teams, reduce_share(teams, me, input));
  if (!me.has_line || me.rank != 0) return;

  // The output is [outer, splits, inner].
  const int64 first =
      ((me.outer * teams.splits + me.split) * teams.inner.value + me.inner) * kLines;
#pragma unroll
  for (int i = 0; i < kLines; ++i) {
    if (teams.splits == 1) {
      store(output + (first + i) * sizeof(Out), Reducer::finish<Out>(total[i]));
    } else {
      store(output + (first + i) * sizeof(Reducer::Value), total[i]);
    }
  }
}
