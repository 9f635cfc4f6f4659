#pragma once

// Layer and RMS norm, forward and backward. The source defines `kCentered`, and what rows/rows.cuh
// names.

constexpr bool kWeighted = true;

#include "rows/rows.cuh"

// Also saves the line's statistics.
__forceinline__ auto normalizing(const RowArguments& arguments, const Member& me, Real mean,
                                 Real squares) {
  const Real scale = 1 / sqrt(squares / Real(arguments.teams.extent) + Real(arguments.eps));
  const Lines& statistics = arguments.statistics;
  if (statistics.data != nullptr && me.has_line && me.part == 0 && me.rank == 0) {
    store(me.line_of(statistics), mean);
    store(me.line_of(statistics) + statistics.stride, scale);
  }
  return
      [=](Real x, Real, Real weight, Real bias) { return fma((x - mean) * scale, weight, bias); };
}

struct LayerNorm {
  using Reducer = MomentsOf<Real>;

  const RowArguments& arguments;

  static __forceinline__ Real padding() { return 0; }

  static __forceinline__ Moments<Real> measure(const Share& share, const Member& me) {
    // Distances from one of the elements make the mean of a constant line exact.
    const Real origin = share.body.packs[0][0][0];
    const Real count = share.body.size(me);
    Real sum = 0;
    share.body.for_each_present(me, {}, [&](Real x, Real, Real) { sum += x - origin; });
    const Real mean = fma(sum, MomentsOf<Real>::reciprocal(fmax(count, Real(1))), origin);
    Real squares = 0;
    share.body.for_each_present(
        me, {}, [&](Real x, Real, Real) { squares = fma(x - mean, x - mean, squares); });
    return {count, mean, squares};
  }

  __forceinline__ auto applying(Moments<Real> moments, const Member& me) const {
    return normalizing(arguments, me, moments.mean, moments.squares);
  }
};

struct RmsNorm {
  using Reducer = SumOf<Real>;

  const RowArguments& arguments;

  static __forceinline__ Real padding() { return 0; }

  static __forceinline__ Real measure(const Share& share, const Member&) {
    Real squares = 0;
    share.body.for_each([&](Real x, Real) { squares = fma(x, x, squares); });
    return squares;
  }

  __forceinline__ auto applying(Real squares, const Member& me) const {
    return normalizing(arguments, me, 0, squares);
  }
};

// The summary is the sum of `grad * weight`, and that of its product with the normalized input.
struct Backward {
  using Reducer = Several<SumOf<Real>, 2>;

  const RowArguments& arguments;

  static __forceinline__ Real padding() { return 0; }

  __forceinline__ Reducer::Value measure(const Share& share, const Member& me) const {
    const Real mean = kCentered ? statistic(me, 0) : 0;
    const Real scale = statistic(me, 1);
    Reducer::Value sums = Reducer::identity();
    share.body.for_each_present(me, arguments.weight, [&](Real grad, Real x, Real weight) {
      if constexpr (kCentered) sums[0] = fma(grad, weight, sums[0]);
      sums[1] = fma(grad * weight, (x - mean) * scale, sums[1]);
    });
    return sums;
  }

  __forceinline__ auto applying(Reducer::Value sums, const Member& me) const {
    const Real mean = kCentered ? statistic(me, 0) : 0;
    const Real scale = statistic(me, 1);
    const Real offset = kCentered ? sums[0] / Real(arguments.teams.extent) : 0;
    const Real slope = sums[1] / Real(arguments.teams.extent);
    return [=](Real grad, Real x, Real weight, Real) {
      return scale * (grad * weight - offset - (x - mean) * scale * slope);
    };
  }

  __forceinline__ Real statistic(const Member& me, int which) const {
    const Lines& view = arguments.statistics;
    return me.has_line ? load_pack<Real>(me.line_of(view) + which * view.stride)[0] : 0;
  }
};

extern "C" __global__ __launch_bounds__(kMaxThreads) void normalize(
    const __grid_constant__ RowArguments arguments) {
  using Pass = Conditional<kBackward, Backward, Conditional<kCentered, LayerNorm, RmsNorm>>;
  rewrite_lines(arguments, Pass{arguments});
}
