#pragma once

// The reducers of a program's outputs, each of which is a `Written`.

#include "common/program.cuh"
#include "common/reducers.cuh"
#include "common/warp.cuh"

template <class T>
struct LogAddExpOf : NumberReducer<T> {
  static __forceinline__ T identity() { return lowest<T>(); }
  static __forceinline__ T combine(T a, T b) { return ExactOps::logaddexp(a, b); }
};

template <class Out, template <class> class OfLogSumExp, class T = Compute<typename Out::Type>>
using ChosenReducer =
    typename Nth<int(Out::kOp), SumOf<T>, MaxOf<T>, MinOf<T>, ProductOf<T>, OfLogSumExp<T>>::Type;

template <class Out>
using ReducerOf = ChosenReducer<Out, LogSumExpOf>;
template <class Out>
using ReducedValue = typename ReducerOf<Out>::Value;

// Its values are plain terms, so each step rounds: for short chains.
template <class Out>
using FoldOf = ChosenReducer<Out, LogAddExpOf>;

// Of terms that one thread holds. `FoldOf<Out>::identity()` stands for one that is absent.
template <class Out, class T, int kCount>
__forceinline__ ReducedValue<Out> reduce_terms(const Array<T, kCount>& terms) {
  if constexpr (Out::kOp == ReduceOp::LogSumExp) {
    return ReducerOf<Out>::of_terms(terms);
  } else {
    T total = terms[0];
#pragma unroll
    for (int i = 1; i < kCount; ++i) total = ReducerOf<Out>::combine(total, terms[i]);
    return total;
  }
}

// Over each group of `kLanes` neighbouring lanes. The whole warp calls it.
template <class Out, int kLanes>
__forceinline__ auto finish_over_lanes(ReducedValue<Out> value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = ReducerOf<Out>::combine(value, shuffle_xor(value, distance));
  }
  return ReducerOf<Out>::template finish<Compute<typename Out::Type>>(value);
}
