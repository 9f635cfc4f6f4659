#pragma once

// One spelling for each row of the op table, under the row's name.

#include "common/activations.cuh"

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
  static __forceinline__ auto expm1(auto x) { return ::expm1(x); }
  static __forceinline__ auto exp2(auto x) { return ::exp2(x); }
  static __forceinline__ auto log1p(auto x) { return ::log1p(x); }
  // CUDA's own are a unit off for some powers of their bases.
  template <class T>
  static __forceinline__ T log2(T x) {
    int exponent = 0;
    return ::frexp(x, &exponent) == T(0.5) ? T(exponent - 1) : ::log2(x);
  }
  template <class T>
  static __forceinline__ T log10(T x) {
    const T near = ::log10(x);
    const int whole = int(::fmin(::fmax(near, T(0)), T(31)) + T(0.5));
    T power = 1, square = 10;
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2, square *= square) power *= whole & bit ? square : T(1);
    return x == power ? T(whole) : near;
  }
  static __forceinline__ auto asin(auto x) { return ::asin(x); }
  static __forceinline__ auto acos(auto x) { return ::acos(x); }
  static __forceinline__ auto atan(auto x) { return ::atan(x); }
  static __forceinline__ auto sinh(auto x) { return ::sinh(x); }
  static __forceinline__ auto cosh(auto x) { return ::cosh(x); }
  static __forceinline__ auto asinh(auto x) { return ::asinh(x); }
  static __forceinline__ auto acosh(auto x) { return ::acosh(x); }
  static __forceinline__ auto atanh(auto x) { return ::atanh(x); }
  static __forceinline__ auto floor(auto x) { return ::floor(x); }
  static __forceinline__ auto ceil(auto x) { return ::ceil(x); }
  static __forceinline__ auto round(auto x) { return ::rint(x); }
  static __forceinline__ auto trunc(auto x) { return ::trunc(x); }
  static __forceinline__ int isnan(auto x) { return x != x; }
  static __forceinline__ int isfinite(auto x) { return fabs(x) < __int_as_float(0x7f800000); }
  static __forceinline__ auto bitwise_invert(auto x) { return ~x; }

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

  static __forceinline__ auto atan2(auto a, auto b) { return ::atan2(a, b); }
  static __forceinline__ auto hypot(auto a, auto b) { return ::hypot(a, b); }
  static __forceinline__ auto copysign(auto a, auto b) { return ::copysign(a, b); }

  template <class T>
  static __forceinline__ T logaddexp(T a, T b) {
    return maximum(a, b) + log1p(exp(a == b ? T(0) : -fabs(a - b)));
  }

  // Neighbouring floats of one sign have neighbouring bits.
  template <class Stored, class T>
  static __forceinline__ T nextafter(T a, T b) {
    if constexpr (kSame<Stored, T>) {
      return ::nextafter(a, b);
    } else {
      using Bits = decltype(Stored::bits);
      if (a == b) return b;
      if (a != a || b != b) return a + b;
      if (a == 0) return copysign(widen(Stored{1}), b);
      return widen(Stored{Bits(narrow<Stored>(a).bits + ((a < b) == (a > 0) ? 1 : -1))});
    }
  }

  // Whether a quotient that leaves `rest` over lies above the exact one.
  template <class T>
  static __forceinline__ bool is_past(T rest, T divisor) {
    return rest != 0 && (rest < 0) != (divisor < 0);
  }

  template <class T>
  static __forceinline__ T floor_divide(T a, T b) {
    if constexpr (kIsFloating<T>) {
      const T whole = floor(a / b);
      if (!isfinite(whole) || !isfinite(b)) return whole;
      return is_past(fma(-whole, b, a), b) ? whole - 1 : whole;
    } else {
      if (b == 0 || b == -1) return multiply(a, b);
      return a / b - is_past(a % b, b);
    }
  }

  template <class T>
  static __forceinline__ T remainder(T a, T b) {
    if constexpr (kIsFloating<T>) {
      const T rest = fmod(a, b);
      return copysign(is_past(rest, b) ? rest + b : rest, b);
    } else {
      if (b == 0 || b == -1) return 0;
      return is_past(a % b, b) ? a % b + b : a % b;
    }
  }

  static __forceinline__ auto bitwise_and(auto a, auto b) { return a & b; }
  static __forceinline__ auto bitwise_or(auto a, auto b) { return a | b; }
  static __forceinline__ auto bitwise_xor(auto a, auto b) { return a ^ b; }

  template <class T>
  static __forceinline__ T bitwise_left_shift(T a, T count) {
    return Wrapping<T>(count) < 8 * sizeof(T) ? T(Wrapping<T>(a) << count) : T(0);
  }

  template <class T>
  static __forceinline__ T bitwise_right_shift(T a, T count) {
    return a >> (Wrapping<T>(count) < 8 * sizeof(T) ? count : T(8 * sizeof(T) - 1));
  }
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
  if constexpr (kSame<T, int64>) {
    return bits;
  } else if constexpr (kSame<T, float>) {
    return float(uint32(bits >> 40)) * 0x1p-24f;
  } else {
    return double(bits >> 11) * 0x1p-53;
  }
}
