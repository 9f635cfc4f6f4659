#pragma once

// One spelling for each row of the op table, under the row's name.

#include "activations.cuh"

// Signed overflow is undefined, so integers wrap by way of their unsigned type.
template <class T>
using Wrapping = Conditional<kIsFloating<T>, T, Conditional<sizeof(T) == 8, uint64, uint32>>;

template <Accuracy kAccuracy>
struct ScalarOps : Activations<kAccuracy> {
  template <class T>
  static __forceinline__ T negative(T x) {
    return T(-Wrapping<T>(x));
  }

  template <class T>
  static __forceinline__ T abs(T x) {
    if constexpr (kIsFloating<T>) {
      return fabs(x);
    } else {
      return x < 0 ? negative(x) : x;
    }
  }

  template <class T>
  static __forceinline__ T sign(T x) {
    return T((x > 0) - (x < 0));
  }

  template <class T>
  static __forceinline__ T relu(T x) {
    return maximum(x, T(0));
  }

  static __forceinline__ auto exp(auto x) { return ::exp(x); }
  static __forceinline__ auto log(auto x) { return ::log(x); }
  static __forceinline__ auto sqrt(auto x) { return ::sqrt(x); }
  static __forceinline__ auto sin(auto x) { return ::sin(x); }
  static __forceinline__ auto cos(auto x) { return ::cos(x); }
  static __forceinline__ auto erf(auto x) { return ::erf(x); }

  template <class T>
  static __forceinline__ T add(T a, T b) {
    return T(Wrapping<T>(a) + Wrapping<T>(b));
  }

  template <class T>
  static __forceinline__ T subtract(T a, T b) {
    return T(Wrapping<T>(a) - Wrapping<T>(b));
  }

  template <class T>
  static __forceinline__ T multiply(T a, T b) {
    return T(Wrapping<T>(a) * Wrapping<T>(b));
  }

  static __forceinline__ auto divide(auto a, auto b) { return a / b; }

  template <class T>
  static __forceinline__ T pow(T base, T exponent) {
    if constexpr (kIsFloating<T>) {
      return ::pow(base, exponent);
    } else {
      if (exponent < 0 && base != 1 && base != -1) return 0;
      T power = 1;
      for (Wrapping<T> bits = exponent; bits != 0; bits >>= 1) {
        if (bits & 1) power = multiply(power, base);
        base = multiply(base, base);
      }
      return power;
    }
  }

  // NaN wins both.
  static __forceinline__ auto maximum(auto a, auto b) { return a > b || a != a ? a : b; }
  static __forceinline__ auto minimum(auto a, auto b) { return a < b || a != a ? a : b; }

  static __forceinline__ float maximum(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }

  static __forceinline__ float minimum(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }

  static __forceinline__ int equal(auto a, auto b) { return a == b; }
  static __forceinline__ int not_equal(auto a, auto b) { return a != b; }
  static __forceinline__ int less(auto a, auto b) { return a < b; }
  static __forceinline__ int less_equal(auto a, auto b) { return a <= b; }
  static __forceinline__ int greater(auto a, auto b) { return a > b; }
  static __forceinline__ int greater_equal(auto a, auto b) { return a >= b; }
};

// The host's `random_bits`: Threefry-2x32 with 20 rounds.
__forceinline__ uint64 random_bits(uint64 key, uint64 counter) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32 keys[] = {uint32(key), uint32(key >> 32), uint32(key ^ key >> 32) ^ 0x1bd11bdau};
  uint32 first = uint32(counter) + keys[0];
  uint32 second = uint32(counter >> 32) + keys[1];
#pragma unroll
  for (int round = 0; round < 20; ++round) {
    first += second;
    second = __funnelshift_l(second, second, kRotations[round % 8]) ^ first;
    if (round % 4 == 3) {
      const int injection = round / 4 + 1;
      first += keys[injection % 3];
      second += keys[(injection + 1) % 3] + injection;
    }
  }
  return uint64(first) << 32 | second;
}

template <class T>
__forceinline__ T random_uniform(int64 key, int64 counter) {
  const uint64 bits = random_bits(key, counter);
  if constexpr (kSame<T, float>) {
    return float(uint32(bits >> 40)) * 0x1p-24f;
  } else {
    return double(bits >> 11) * 0x1p-53;
  }
}
