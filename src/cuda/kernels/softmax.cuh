#pragma once

// Softmax, forward and backward. A team holds its part of a line in registers, so that the line is
// read once: it is measured there, and the line's summary is then applied to it.
//
// The source defines the element type `T`, `kBackward` and `kLog`, and that a thread holds `kSlots`
// packs of `kWidth` elements of each input.

#include "cluster.cuh"
#include "grid.cuh"
#include "pack.cuh"
#include "reducers.cuh"

constexpr int kMaxThreads = 1024;
constexpr int kInputs = kBackward ? 2 : 1;

using Real = Compute<T>;
using Exponential = ExponentialsOf<Real, sizeof(T) == 2 ? Accuracy::Half : Accuracy::Full>;

struct Forward {
  using Reducer = Exponential;

  static __forceinline__ Real padding() { return lowest<Real>(); }

  static __forceinline__ Reducer::Value measure(const auto& share) {
    Reducer::Value summary = Reducer::identity();
    summary.top = fmax(summary.top, share.largest());
    share.for_each([&](Real x, Real) { summary.sum += Exponential::exp(x - summary.top); });
    return summary;
  }

  static __forceinline__ auto applying(Reducer::Value summary) {
    const Real scale = kLog ? log(summary.sum) : 1 / summary.sum;
    return [=](Real x, Real) {
      return kLog ? x - summary.top - scale : Exponential::exp(x - summary.top) * scale;
    };
  }
};

struct Backward {
  using Reducer = SumOf<Real>;

  static __forceinline__ Real padding() { return 0; }

  static __forceinline__ Real measure(const auto& share) {
    Real sum = 0;
    share.for_each([&](Real grad, Real output) { sum += kLog ? grad : grad * output; });
    return sum;
  }

  static __forceinline__ auto applying(Real sum) {
    return [=](Real grad, Real output) {
      return kLog ? grad - Exponential::exp(output) * sum : output * (grad - sum);
    };
  }
};

using Pass = Conditional<kBackward, Backward, Forward>;
using Summary = Pass::Reducer::Value;

// Up to `kCount` packs of each input, a team's size apart. The rest are padding.
template <int kPackWidth, int kCount>
struct Held {
  using Packed = Pack<T, kPackWidth>;

  Packed packs[kInputs][kCount];
  int64 first;
  // Pack i exists if i * team_size < reach.
  int reach;

  __forceinline__ void load(const SoftmaxArguments& arguments, const Member& me) {
    typename Packed::Values padding;
#pragma unroll
    for (Real& value : padding.items) value = Pass::padding();
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const Lines& view = arguments.inputs[input];
      const char* address = me.line_of(view) + first * view.stride;
#pragma unroll
      for (int i = 0; i < kCount; ++i, address += view.stride * (kPackWidth * me.team_size)) {
        packs[input][i] = Packed::of(padding);
        if (i * me.team_size < reach) packs[input][i] = load_pack<T, kPackWidth>(address);
      }
    }
  }

  __forceinline__ void for_each(const auto& visit) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int j = 0; j < kPackWidth; ++j) visit(packs[0][i][j], packs[kInputs - 1][i][j]);
    }
  }

  // Of the first input, but for any NaN. Packed halves are compared in pairs, without widening.
  __forceinline__ Real largest() const {
    if constexpr (kIsHalf<T> && kPackWidth > 1) {
      const auto pairs = bit_cast<Array<uint32, kCount * kPackWidth / 2>>(packs[0]);
      uint32 top = pairs[0];
#pragma unroll
      for (const uint32 pair : pairs.items) top = larger_pair<T>(top, pair);
      return fmax(widen_pair<T>(top).x, widen_pair<T>(top).y);
    } else {
      Real top = lowest<Real>();
      for_each([&](Real x, Real) { top = fmax(top, x); });
      return top;
    }
  }

  // The compiler would keep the halves that it has widened, in twice the registers, and spill them.
  // Mixing in a zero that it cannot see makes it widen them again.
  __forceinline__ void forget_widened(uint32 zero) {
    if constexpr (kIsHalf<T> && kPackWidth > 1 && !kBackward) {
#pragma unroll
      for (Packed& pack : packs[0]) {
        pack.word = {pack.word.x ^ zero, pack.word.y ^ zero, pack.word.z ^ zero,
                     pack.word.w ^ zero};
      }
    }
  }

  __forceinline__ void store(const Lines& view, const Member& me, const auto& apply) const {
    char* address = me.line_of(view) + first * view.stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i, address += view.stride * (kPackWidth * me.team_size)) {
      if (i * me.team_size >= reach) break;
      typename Packed::Values values;
#pragma unroll
      for (int j = 0; j < kPackWidth; ++j) {
        values[j] = apply(packs[0][i][j], packs[kInputs - 1][i][j]);
      }
      store_pack<T, kPackWidth>(address, values);
    }
  }
};

// A thread's share of a line. Packs start at the line's first aligned address, which is the same
// element in every view. The few elements before and after them go to the first members, one each.
struct Share {
  Held<kWidth, kSlots> body;
  Held<1, 1> edge;

  __forceinline__ Share(const SoftmaxArguments& arguments, const Member& me) {
    const Teams& teams = arguments.teams;
    const int head = -uint64(me.line_of(arguments.result)) / sizeof(T) % kWidth;
    const int64 packs = uint64(teams.extent - head) / kWidth;
    const int64 first_pack = me.part * teams.part_extent + me.rank;
    body.first = head + first_pack * kWidth;
    body.reach = me.has_line ? min(packs - first_pack, teams.part_extent - me.rank) : 0;
    edge.first = me.rank < head ? me.rank : packs * kWidth + me.rank;
    edge.reach = kWidth > 1 && me.has_line && me.part == 0 && edge.first < teams.extent;
  }

  __forceinline__ void for_each(const auto& visit) const {
    body.for_each(visit);
    if constexpr (kWidth > 1) edge.for_each(visit);
  }

  __forceinline__ Real largest() const { return fmax(body.largest(), edge.largest()); }
};

extern "C" __global__ __launch_bounds__(kMaxThreads) void softmax(
    const __grid_constant__ SoftmaxArguments arguments) {
  const Teams& teams = arguments.teams;
  const Exchange exchange = arguments.exchange;
  const Member me(teams);
  Share share(arguments, me);
  __shared__ Mailbox<Pass::Reducer> mailbox;
  if (exchange == Exchange::Cluster) mailbox.open(teams);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  share.body.load(arguments, me);
  share.edge.load(arguments, me);

  Summary summary = Pass::Reducer::identity();
  if (exchange != Exchange::Apply) {
    summary = combine_team<Pass::Reducer, kMaxThreads>(teams, Pass::measure(share));
  } else if (me.has_line) {
    summary = load_pack<Summary>(me.line_of(arguments.summaries)).word;
  }
  if (exchange == Exchange::Measure) {
    if (me.has_line && me.rank == 0) {
      store(me.line_of(arguments.summaries) + me.part * arguments.summaries.stride, summary);
    }
    return;
  }
  if (exchange == Exchange::Cluster) summary = mailbox.combine(teams, me, summary);

  const auto apply = Pass::applying(summary);
  share.body.forget_widened(teams.parts == 0);
  share.body.store(arguments.result, me, apply);
  share.edge.store(arguments.result, me, apply);
}
