#pragma once

// The types that elements are stored as, and their conversions to and from the types that
// arithmetic runs in. Every narrowing rounds to the nearest even.

#include "common/meta.cuh"

struct Float16 {
  uint16 bits;
};
struct BFloat16 {
  uint16 bits;
};
struct Float8E4M3 {
  uint8 bits;
};
struct Float8E5M2 {
  uint8 bits;
};
struct Bool {
  uint8 byte;
};

template <class T>
constexpr bool kIsHalf = kSame<T, Float16> || kSame<T, BFloat16>;
template <class T>
constexpr bool kIsFloat8 = kSame<T, Float8E4M3> || kSame<T, Float8E5M2>;
template <class T>
constexpr bool kIsFloating = kSame<T, double> || kSame<T, float> || kIsHalf<T> || kIsFloat8<T>;

// The host's `compute_type`.
template <class T>
using Compute = Conditional<kIsFloating<T>, Conditional<sizeof(T) == 8, double, float>,
                            Conditional<sizeof(T) == 8, int64, int>>;

__forceinline__ double widen(double x) { return x; }
__forceinline__ float widen(float x) { return x; }
__forceinline__ int64 widen(int64 x) { return x; }
__forceinline__ int widen(int x) { return x; }
__forceinline__ int widen(int8 x) { return x; }
__forceinline__ int widen(uint8 x) { return x; }
__forceinline__ int widen(Bool x) { return x.byte != 0; }
__forceinline__ float widen(BFloat16 x) { return __uint_as_float(uint32(x.bits) << 16); }

__forceinline__ float widen(Float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

__forceinline__ float widen(Float8E5M2 x) { return widen(Float16{uint16(x.bits << 8)}); }

// In a float16's fields, the bits read 2^8 too small, subnormals included.
__forceinline__ float widen(Float8E4M3 x) {
  const uint32 magnitude = x.bits & 0x7f;
  const uint32 bits = (x.bits & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7);
  return widen(Float16{uint16(bits)}) * 256.f;
}

// `kTooLarge` is the code of what does not fit: infinity, or the largest number.
template <int kMantissaBits, int kBias, uint32 kTooLarge>
__forceinline__ uint8 encode_float8(float x) {
  constexpr int kDropped = 23 - kMantissaBits;
  const uint32 bits = __float_as_uint(fabsf(x));
  const uint32 rounded = bits + (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
  const uint32 normal = min((rounded >> kDropped) - ((127 - kBias) << kMantissaBits), kTooLarge);
  const uint32 subnormal = __float2uint_rn(fabsf(x) * (1 << (kBias - 1 + kMantissaBits)));
  const uint32 code = bits < (128u - kBias) << 23 ? subnormal : normal;
  return (x != x ? 0x7f : code) | (__float_as_uint(x) >> 24 & 0x80);
}

// Two values as a packed pair of a 16-bit or 8-bit float; `low` has the lower address.
template <class T>
__forceinline__ uint32 narrow_pair(float low, float high) {
  uint32 pair;
  if constexpr (kSame<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (kSame<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (kSame<T, Float8E5M2>) {
    // The GPU's own conversion saturates, where this type has an infinity.
    pair = encode_float8<2, 15, 0x7c>(low) | encode_float8<2, 15, 0x7c>(high) << 8;
  } else if constexpr (__CUDA_ARCH__ < 890) {
    pair = encode_float8<3, 7, 0x7e>(low) | encode_float8<3, 7, 0x7e>(high) << 8;
  } else {
    uint16 bytes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
    pair = bytes;
  }
  return pair;
}

// The inverse of `narrow_pair`.
template <class T>
__forceinline__ float2 widen_pair(uint32 pair) {
  if constexpr (kSame<T, BFloat16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    using Bits = decltype(T::bits);
    return {widen(T{Bits(pair)}), widen(T{Bits(pair >> 8 * sizeof(T))})};
  }
}

// `a * b + c` on each of two 16-bit floats.
template <class T>
__forceinline__ uint32 fma_pair(uint32 a, uint32 b, uint32 c) {
  uint32 d;
  if constexpr (kSame<T, Float16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  }
  return d;
}

// The larger of each two 16-bit floats; NaN loses.
template <class T>
__forceinline__ uint32 larger_pair(uint32 a, uint32 b) {
  if constexpr (kSame<T, Float16>) {
    asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

template <class T>
__forceinline__ T narrow(Compute<T> x) {
  if constexpr (kIsHalf<T> || kIsFloat8<T>) {
    return T{decltype(T::bits)(narrow_pair<T>(x, 0.f))};
  } else if constexpr (kSame<T, Bool>) {
    return Bool{x != 0};
  } else {
    return T(x);
  }
}

// `x` as a T would hold it. A float is truncated and saturates at the limits of int64 or int32, NaN
// gives 0, and a narrower integer then wraps.
template <class T, class From>
__forceinline__ Compute<T> cast(From x) {
  if constexpr (kSame<T, Bool>) {
    return x != 0;
  } else if constexpr (kIsFloating<From> && !kIsFloating<T>) {
    // The conversion instructions saturate, but make the lowest integer of some NaNs.
    if (x != x) return 0;
    if constexpr (kSame<From, float>) {
      return widen(T(sizeof(T) == 8 ? __float2ll_rz(x) : __float2int_rz(x)));
    } else {
      return widen(T(sizeof(T) == 8 ? __double2ll_rz(x) : __double2int_rz(x)));
    }
  } else {
    return widen(narrow<T>(Compute<T>(x)));
  }
}

// The T in the low bytes of `word`.
template <class T>
__forceinline__ T from_word(uint64 word) {
  return bit_cast<T>(Conditional<sizeof(T) == 8, uint64, uint32>(word));
}
