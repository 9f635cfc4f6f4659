#pragma once

// Softmax, forward and backward. The source defines `kLog`, and what rows/rows.cuh names.

constexpr bool kWeighted = false;

#include "rows/rows.cuh"

using Exponential = ExponentialsOf<Real, sizeof(T) == 2 ? Accuracy::Half : Accuracy::Full>;

struct Forward {
  using Reducer = Exponential;

  static __forceinline__ Real padding() { return lowest<Real>(); }

  static __forceinline__ Reducer::Value measure(const Share& share, const Member&) {
    Reducer::Value summary = Reducer::identity();
    summary.top = fmax(summary.top, share.largest());
    share.for_each([&](Real x, Real) { summary.sum += Exponential::exp(x - summary.top); });
    return summary;
  }

  static __forceinline__ auto applying(Reducer::Value summary, const Member&) {
    const Real scale = kLog ? log(summary.sum) : 1 / summary.sum;
    return [=](Real x, Real) {
      return kLog ? x - summary.top - scale : Exponential::exp(x - summary.top) * scale;
    };
  }
};

struct Backward {
  using Reducer = SumOf<Real>;

  static __forceinline__ Real padding() { return 0; }

  static __forceinline__ Real measure(const Share& share, const Member&) {
    Real sum = 0;
    share.for_each([&](Real grad, Real output) { sum += kLog ? grad : grad * output; });
    return sum;
  }

  static __forceinline__ auto applying(Real sum, const Member&) {
    return [=](Real grad, Real output) {
      return kLog ? grad - Exponential::exp(output) * sum : output * (grad - sum);
    };
  }
};

extern "C" __global__ __launch_bounds__(kMaxThreads) void softmax(
    const __grid_constant__ RowArguments arguments) {
  rewrite_lines(arguments, Conditional<kBackward, Backward, Forward>{});
}
