#pragma once

// The little of the standard library that the kernels need, since NVRTC has none.

using int8 = signed char;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using int64 = long long;
using uint64 = unsigned long long;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kCondition, class Then, class Else>
struct Choice {
  using Type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool kCondition, class Then, class Else>
using Conditional = typename Choice<kCondition, Then, Else>::Type;

template <class To, class From>
__forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

// Has one unused element when kSize is 0.
template <class T, int kSize>
struct Array {
  T items[kSize > 0 ? kSize : 1];

  __forceinline__ T& operator[](int index) { return items[index]; }
  __forceinline__ const T& operator[](int index) const { return items[index]; }
};

template <int kValue>
struct Index {
  static constexpr int value = kValue;
  constexpr operator int() const { return kValue; }
};

// Calls `body(Index<0>{})`, ..., `body(Index<kCount - 1>{})`. Take the index as
// `[&]<int kI>(Index<kI>) { ... }` to use it as a template argument.
template <int kCount, int kFirst = 0, class Body>
__forceinline__ void static_for(Body&& body) {
  if constexpr (kFirst < kCount) {
    body(Index<kFirst>{});
    static_for<kCount, kFirst + 1>(body);
  }
}

template <class... Types>
struct List {};

template <class... Types>
struct Tuple {};
template <class First, class... Rest>
struct Tuple<First, Rest...> {
  First first;
  Tuple<Rest...> rest;
};

template <int kIndex, class AnyTuple>
__forceinline__ auto& get(AnyTuple& tuple) {
  if constexpr (kIndex == 0) {
    return tuple.first;
  } else {
    return get<kIndex - 1>(tuple.rest);
  }
}

template <int kIndex, class... Types>
struct Nth;
template <class First, class... Rest>
struct Nth<0, First, Rest...> {
  using Type = First;
};
template <int kIndex, class First, class... Rest>
struct Nth<kIndex, First, Rest...> : Nth<kIndex - 1, Rest...> {};
