#pragma once

// The body of softmax and the norms. A team holds its split of a line in registers, so that the
// line is read once: it is measured there, and the line's summary is then applied to it.
//
// The source defines the element type `T` and `kBackward`, and that a thread holds `kSlots` packs
// of `kWidth` elements of each input. With `kWeighted`, elements come with their weight and bias.

#include "common/grid.cuh"
#include "common/pack.cuh"
#include "common/reducers.cuh"
#include "rows/cluster.cuh"

constexpr int kMaxThreads = 1024;
constexpr int kInputs = kBackward ? 2 : 1;

using Real = Compute<T>;

template <int kPackWidth>
__forceinline__ Pack<T, kPackWidth> filled(Real value) {
  typename Pack<T, kPackWidth>::Values values;
#pragma unroll
  for (Real& each : values.items) each = value;
  return Pack<T, kPackWidth>::of(values);
}

// Every line reads the same weights, so they come from the cache, and are not held.
template <int kPackWidth>
__forceinline__ Pack<T, kPackWidth> load_weights(const Lines& view, int64 position, Real absent) {
  if (view.data == nullptr) return filled<kPackWidth>(absent);
  return load_pack<T, kPackWidth>(view.data + position * view.stride);
}

// Up to `kCount` packs of each input, a team's size apart. The rest are padding.
template <int kPackWidth, int kCount>
struct Held {
  using Packed = Pack<T, kPackWidth>;

  Packed packs[kInputs][kCount];
  int64 first;
  // Pack i exists if i * team_size < reach.
  int reach;

  __forceinline__ void load(const RowArguments& arguments, const Member& me, Real padding) {
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const Lines& view = arguments.inputs[input];
      const char* address = me.line_of(view) + first * view.stride;
#pragma unroll
      for (int i = 0; i < kCount; ++i, address += view.stride * (kPackWidth * me.team_size)) {
        packs[input][i] = filled<kPackWidth>(padding);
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

  // How many of the elements are not padding.
  __forceinline__ int size(const Member& me) const {
    int count = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) count += i * me.team_size < reach;
    return count * kPackWidth;
  }

  // As `for_each`, without the padding, and with each element's weight.
  __forceinline__ void for_each_present(const Member& me, const Lines& weight,
                                        const auto& visit) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i * me.team_size >= reach) break;
      const Packed weights = load_weights<kPackWidth>(weight, position(me, i), 1);
#pragma unroll
      for (int j = 0; j < kPackWidth; ++j) {
        visit(packs[0][i][j], packs[kInputs - 1][i][j], weights[j]);
      }
    }
  }

  // Of the first input, but for any NaN. Packed 16-bit floats are compared in pairs, without
  // widening.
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

  // The compiler would keep the values that it has widened, in twice the registers, and spill them.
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

  __forceinline__ void store(const RowArguments& arguments, const Member& me,
                             const auto& apply) const {
    const Lines& view = arguments.result;
    char* address = me.line_of(view) + first * view.stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i, address += view.stride * (kPackWidth * me.team_size)) {
      if (i * me.team_size >= reach) break;
      typename Packed::Values values;
      if constexpr (kWeighted) {
        const Packed weights = load_weights<kPackWidth>(arguments.weight, position(me, i), 1);
        const Packed biases = load_weights<kPackWidth>(arguments.bias, position(me, i), 0);
#pragma unroll
        for (int j = 0; j < kPackWidth; ++j) {
          values[j] = apply(packs[0][i][j], packs[kInputs - 1][i][j], weights[j], biases[j]);
        }
      } else {
#pragma unroll
        for (int j = 0; j < kPackWidth; ++j) {
          values[j] = apply(packs[0][i][j], packs[kInputs - 1][i][j]);
        }
      }
      store_pack<T, kPackWidth>(address, values);
    }
  }

  __forceinline__ int64 position(const Member& me, int pack) const {
    return first + pack * kPackWidth * me.team_size;
  }
};

// A thread's share of a line. Packs start at the line's first aligned address, which is the same
// element in every view. The few elements before and after them go to the first members, one each.
// Weighted lines have no such elements.
struct Share {
  Held<kWidth, kSlots> body;
  Held<1, 1> edge;

  __forceinline__ Share(const RowArguments& arguments, const Member& me) {
    const Teams& teams = arguments.teams;
    const int head = -uint64(me.line_of(arguments.result)) / sizeof(T) % kWidth;
    const int64 packs = uint64(teams.extent - head) / kWidth;
    const int64 first_pack = me.split * teams.split_extent + me.rank;
    body.first = head + first_pack * kWidth;
    body.reach = me.has_line ? min(packs - first_pack, teams.split_extent - me.rank) : 0;
    edge.first = me.rank < head ? me.rank : packs * kWidth + me.rank;
    edge.reach =
        kWidth > 1 && !kWeighted && me.has_line && me.split == 0 && edge.first < teams.extent;
  }

  __forceinline__ void for_each(const auto& visit) const {
    body.for_each(visit);
    if constexpr (kWidth > 1) edge.for_each(visit);
  }

  __forceinline__ Real largest() const { return fmax(body.largest(), edge.largest()); }
};

// As `combine_team`. A norm's teams never interleave, so a slot of shared memory for each warp is
// enough, and one for each thread would limit occupancy.
template <class Reducer, class Value>
__forceinline__ Value combine_line(const Teams& teams, const Member& me, Value value) {
  if constexpr (kWeighted) {
    __shared__ Value of_warps[kMaxThreads / 32];
    value = combine_lanes<Reducer>(value, 1, me.team_size);
    if (me.team_size <= 32) return value;
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    const Value* first = of_warps + (threadIdx.x - me.rank) / 32;
    return combine_shared<Reducer>(teams, me.team_size / 32, [&](int i) { return first[i]; });
  } else {
    return combine_team<Reducer, kMaxThreads>(teams, value);
  }
}

// A pass has a `Reducer` of summaries, and the `padding` that stands for no element. `measure`
// gives a share's summary, and `applying` the function from a line's elements to its results.
template <class Pass>
__forceinline__ void rewrite_lines(const RowArguments& arguments, const Pass& pass) {
  using Reducer = typename Pass::Reducer;
  using Summary = typename Reducer::Value;
  const Teams& teams = arguments.teams;
  const Exchange exchange = arguments.exchange;
  const Member me(teams);
  Share share(arguments, me);
  __shared__ Mailbox<Reducer> mailbox;
  if (exchange == Exchange::Cluster) mailbox.open(teams);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  share.body.load(arguments, me, Pass::padding());
  share.edge.load(arguments, me, Pass::padding());

  Summary summary = Reducer::identity();
  if (exchange != Exchange::Apply) {
    summary = combine_line<Reducer>(teams, me, pass.measure(share, me));
  } else if (me.has_line) {
    summary = load_pack<Summary>(me.line_of(arguments.summaries)).word;
  }
  if (exchange == Exchange::Measure) {
    if (me.has_line && me.rank == 0) {
      store(me.line_of(arguments.summaries) + me.split * arguments.summaries.stride, summary);
    }
    return;
  }
  if (exchange == Exchange::Cluster) summary = mailbox.combine(teams, me, summary);

  const auto apply = pass.applying(summary, me);
  share.body.forget_widened(teams.splits == 0);
  share.body.store(arguments, me, apply);
  share.edge.store(arguments, me, apply);
}
