#pragma once

// Layer and RMS norm, forward and backward. The source defines `kCentered`, and what rows/rows.cuh
// names.

constexpr bool kWeighted = true;

#include "rows/rows.cuh"

// Also saves the line's statistics.
__forceinline__ auto normalizing(const RowArguments& arguments, const Member& me, Real origin,
                                 Real rest, Real squares) {
  const Real scale = 1 / sqrt(squares / Real(arguments.teams.extent) + Real(arguments.eps));
  const Lines& statistics = arguments.statistics;
  if (statistics.data != nullptr && me.has_line && me.split == 0 && me.rank == 0) {
    store(me.line_of(statistics), origin);
    store(me.line_of(statistics) + statistics.stride, scale);
    store(me.line_of(statistics) + 2 * statistics.stride, rest);
  }
  const Real shift = -rest * scale;
  return [=](Real x, Real, Real weight, Real bias) {
    return fma(kCentered ? fma(x - origin, scale, shift) : x * scale, weight, bias);
  };
}

// Moves the origin to the number nearest to the mean. The share with an outlier has its origin far
// from the line's mean, and a `rest` that spanned that distance would be rounded as coarsely.
__forceinline__ Moments<Real> recentered(Moments<Real> moments) {
  const Real origin = moments.origin + moments.rest;
  return {moments.count, origin, (moments.origin - origin) + moments.rest, moments.squares};
}

struct LayerNorm {
  struct Reducer : MomentsOf<Real> {
    static __forceinline__ Moments<Real> combine(Moments<Real> a, Moments<Real> b) {
      return recentered(MomentsOf<Real>::combine(a, b));
    }
  };

  const RowArguments& arguments;

  static __forceinline__ Real padding() { return 0; }

  static __forceinline__ Moments<Real> measure(const Share& share, const Member& me) {
    // Distances from one of the elements make the mean of a constant line exact.
    const Real first = share.body.packs[0][0][0];
    const Real count = share.body.size(me);
    Real sum = 0;
    share.body.for_each_present(me, {}, [&](Real x, Real, Real) { sum += x - first; });
    const Real weight = MomentsOf<Real>::reciprocal(fmax(count, Real(1)));
    const Real origin = fma(sum, weight, first);
    // That sum is coarse if `first` is an outlier, so the rest is measured from the origin.
    Real distances = 0;
    Real squares = 0;
    share.body.for_each_present(me, {}, [&](Real x, Real, Real) {
      distances += x - origin;
      squares = fma(x - origin, x - origin, squares);
    });
    const Real rest = distances * weight;
    return {count, origin, rest, fma(-count * rest, rest, squares)};
  }

  __forceinline__ auto applying(Moments<Real> moments, const Member& me) const {
    // The splits of a long line are combined by another kernel, which leaves the origin alone.
    moments = recentered(moments);
    return normalizing(arguments, me, moments.origin, moments.rest, moments.squares);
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
    return normalizing(arguments, me, 0, 0, squares);
  }
};

// The summary is the sum of `grad * weight`, and that of its product with the input, normalized
// about the origin. The rest of the mean is the same in every term, so it comes off the sums.
struct Backward {
  using Reducer = Several<SumOf<Real>, 2>;

  const RowArguments& arguments;

  static __forceinline__ Real padding() { return 0; }

  __forceinline__ Reducer::Value measure(const Share& share, const Member& me) const {
    const Real origin = kCentered ? statistic(me, 0) : 0;
    const Real scale = statistic(me, 1);
    Reducer::Value sums = Reducer::identity();
    share.body.for_each_present(me, arguments.weight, [&](Real grad, Real x, Real weight) {
      if constexpr (kCentered) sums[0] = fma(grad, weight, sums[0]);
      sums[1] = fma(grad * weight, (x - origin) * scale, sums[1]);
    });
    return sums;
  }

  __forceinline__ auto applying(Reducer::Value sums, const Member& me) const {
    const Real origin = kCentered ? statistic(me, 0) : 0;
    const Real scale = statistic(me, 1);
    const Real rest = kCentered ? statistic(me, 2) * scale : 0;
    const Real slope = (sums[1] - rest * sums[0]) / Real(arguments.teams.extent);
    const Real offset = kCentered ? sums[0] / Real(arguments.teams.extent) - rest * slope : 0;
    return [=](Real grad, Real x, Real weight, Real) {
      return scale * (grad * weight - offset - (x - origin) * scale * slope);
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
