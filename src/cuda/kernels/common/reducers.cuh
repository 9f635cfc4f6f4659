#pragma once

// A reducer has a `Value`, its `identity` and a commutative `combine`. `lift` makes a Value of an
// element and its index, or passes on the Value of an earlier pass; `finish` makes the result.

#include "common/scalar_ops.cuh"

using ExactOps = ScalarOps<Accuracy::Full>;

template <class T>
__forceinline__ T lowest() {
  if constexpr (kIsFloating<T>) {
    return -__int_as_float(0x7f800000);
  } else {
    return T(Wrapping<T>(1) << (8 * sizeof(T) - 1));
  }
}

template <class T>
struct NumberReducer {
  using Value = T;

  static __forceinline__ T lift(T element, int64) { return element; }

  template <class Out>
  static __forceinline__ Out finish(T value) {
    return narrow<Out>(value);
  }
};

template <class T>
struct SumOf : NumberReducer<T> {
  static __forceinline__ T identity() { return 0; }
  static __forceinline__ T combine(T a, T b) { return ExactOps::add(a, b); }
};

template <class T>
struct ProductOf : NumberReducer<T> {
  static __forceinline__ T identity() { return 1; }
  static __forceinline__ T combine(T a, T b) { return ExactOps::multiply(a, b); }
};

template <class T>
struct MaxOf : NumberReducer<T> {
  static __forceinline__ T identity() { return lowest<T>(); }
  static __forceinline__ T combine(T a, T b) { return ExactOps::maximum(a, b); }
};

template <class T>
struct MinOf : NumberReducer<T> {
  static __forceinline__ T identity() { return -(lowest<T>() + 1); }
  static __forceinline__ T combine(T a, T b) { return ExactOps::minimum(a, b); }
};

template <class T>
struct alignas(16) Indexed {
  T value;
  int64 index;
};

// The state of any reducer is wide already.
template <template <class> class State, class T>
__forceinline__ State<T> widen(State<T> x) {
  return x;
}

template <class T>
struct ArgmaxOf {
  using Value = Indexed<T>;

  static __forceinline__ Value identity() { return {lowest<T>(), MinOf<int64>::identity()}; }
  static __forceinline__ Value lift(T element, int64 index) { return {element, index}; }
  static __forceinline__ Value lift(Value value, int64) { return value; }

  static __forceinline__ bool beats(T x, T y) { return !(x <= y) & (y == y); }

  static __forceinline__ Value combine(Value a, Value b) {
    return beats(a.value, b.value) | (!beats(b.value, a.value) & (a.index < b.index)) ? a : b;
  }

  static __forceinline__ Value append(Value a, Value b) { return beats(b.value, a.value) ? b : a; }

  // If nothing has beaten the identity, all the elements are the lowest.
  template <class Out>
  static __forceinline__ Out finish(Value value) {
    return value.value == lowest<T>() ? 0 : value.index;
  }
};

// A sum of exponentials, as `sum * exp(top)`.
template <class T>
struct alignas(2 * sizeof(T)) Exponentials {
  T top;
  T sum;
};

template <class T, Accuracy kAccuracy = Accuracy::Full>
struct ExponentialsOf {
  using Value = Exponentials<T>;

  static __forceinline__ T exp(T x) {
    return kAccuracy == Accuracy::Half ? exp2_approximate(x * T(kLog2E)) : ::exp(x);
  }

  // The top stays finite, so that an element of -infinity never meets its like in a subtraction.
  static __forceinline__ Value identity() {
    return {T(kSame<T, float> ? -0x1.fffffep127 : -0x1.fffffffffffffp1023), 0};
  }
  static __forceinline__ Value lift(Value value, int64) { return value; }

  static __forceinline__ Value combine(Value a, Value b) {
    const Value high = a.top > b.top ? a : b;
    const Value low = a.top > b.top ? b : a;
    return {high.top, fma(low.sum, exp(low.top - high.top), high.sum)};
  }

  template <class Out>
  static __forceinline__ Out finish(Value value) {
    return value;
  }
};

// An infinite element shows in the sum alone.
template <class T>
struct LogSumExpOf : ExponentialsOf<T, kSame<T, float> ? Accuracy::Half : Accuracy::Full> {
  using Value = Exponentials<T>;

  template <int kCount>
  static __forceinline__ Value of_terms(const Array<T, kCount>& terms) {
    const T least = LogSumExpOf::identity().top;
    T top = least;
#pragma unroll
    for (int i = 0; i < kCount; ++i) top = fmax(top, terms[i]);
    top = fmin(top, -least);
    T sum = LogSumExpOf::exp(terms[0] - top);
#pragma unroll
    for (int i = 1; i < kCount; ++i) sum += LogSumExpOf::exp(terms[i] - top);
    return {top, sum};
  }

  static __forceinline__ Value lift(T element, int64) { return of_terms(Array<T, 1>{element}); }
  static __forceinline__ Value lift(Value value, int64) { return value; }

  template <class Out>
  static __forceinline__ Out finish(Value value) {
    return narrow<Out>(value.top + ::log(value.sum));
  }
};

template <class T>
struct Moments {
  T count;
  // The mean is `origin + rest`. One number would round away the spread of large, close values.
  T origin;
  T rest;
  // The sum of the squared distances from the mean.
  T squares;
};

// Chan's update, in which nothing cancels however far the mean is from 0.
template <class T>
struct MomentsOf {
  using Value = Moments<T>;

  static __forceinline__ Value identity() { return {0, 0, 0, 0}; }
  static __forceinline__ Value lift(Value value, int64) { return value; }

  static __forceinline__ Value combine(Value a, Value b) {
    const T gap = (b.origin - a.origin) + (b.rest - a.rest);
    const bool a_leads = a.count > b.count || (a.count == b.count && a.origin > b.origin) ||
                         (a.count == b.count && a.origin == b.origin && a.rest > b.rest);
    const Value major = a_leads ? a : b;
    const Value minor = a_leads ? b : a;
    const T count = a.count + b.count;
    const T distance = a_leads ? gap : -gap;
    const T step = distance * (minor.count * reciprocal(fmax(count, T(1))));
    return {count, major.origin, major.rest + step,
            fma(step * major.count, distance, a.squares + b.squares)};
  }

  template <class Out>
  static __forceinline__ Out finish(Value value) {
    return value;
  }

  static __forceinline__ float reciprocal(float x) { return reciprocal_approximate(x); }
  static __forceinline__ double reciprocal(double x) { return 1 / x; }
};

// As `combine`, where `b` is of later elements than `a`, which some reducers can make use of.
template <class Reducer, class Value>
__forceinline__ Value append(const Value& a, const Value& b) {
  if constexpr (requires { Reducer::append(a, b); }) {
    return Reducer::append(a, b);
  } else {
    return Reducer::combine(a, b);
  }
}

// Several reductions side by side.
template <class Reducer, int kCount>
struct Several {
  using Value = Array<typename Reducer::Value, kCount>;

  static __forceinline__ Value identity() {
    Value value;
#pragma unroll
    for (int i = 0; i < kCount; ++i) value[i] = Reducer::identity();
    return value;
  }

  static __forceinline__ Value combine(Value a, const Value& b) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) a[i] = Reducer::combine(a[i], b[i]);
    return a;
  }
};
