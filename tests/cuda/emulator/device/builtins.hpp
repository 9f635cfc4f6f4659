#pragma once

// What CUDA C++ has without an include, for g++. It includes no standard header either, which
// keeps a compilation short.

#include "interface.hpp"

#define __CUDA_ARCH__ 800
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// One block runs at a time.
#define __shared__ static
#define __builtin_assume(condition)
#define memcpy __builtin_memcpy

#define threadIdx (emulator::machine->thread)
#define blockIdx (emulator::machine->block)
#define blockDim (emulator::machine->block_size)
#define gridDim (emulator::machine->grid_size)

namespace emulator {

inline const Machine* machine;

template <class T>
struct Lanes {
  const Offer* offers;

  T operator[](int lane) const {
    T value;
    memcpy(&value, offers + lane, sizeof(T));
    return value;
  }
};

template <class T>
Lanes<T> exchange(const T& value) {
  static_assert(sizeof(T) <= sizeof(Offer));
  Offer offer;
  memcpy(&offer, &value, sizeof(T));
  return {machine->exchange(offer)};
}

inline int lane() { return threadIdx.x % 32; }

template <class T>
struct Parameter {
  using Type = T;
};
template <class T>
struct Parameter<const T&> : Parameter<T> {};

template <auto kFunction>
struct Entry;
template <class... Parameters, void (*kFunction)(Parameters...)>
struct Entry<kFunction> {
  template <int... kIndices>
  static void run(const Machine& running, const void* const* arguments) {
    machine = &running;
    kFunction(*static_cast<const typename Parameter<Parameters>::Type*>(arguments[kIndices])...);
  }

  static constexpr Kernel kKernel = {sizeof...(Parameters),
                                     {sizeof(Parameters)...},
                                     run<__integer_pack(int(sizeof...(Parameters)))...>};
};

}  // namespace emulator

struct alignas(8) float2 {
  float x, y;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) ulonglong2 {
  unsigned long long x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline void __syncthreads() { emulator::machine->wait_for_block(); }
inline void __syncwarp() { emulator::exchange(0); }
inline void __threadfence_system() {}

// The kernels name the whole warp in every mask.
auto __shfl_sync(unsigned, auto value, int lane) { return emulator::exchange(value)[lane & 31]; }
auto __shfl_xor_sync(unsigned mask, auto value, int distance) {
  return __shfl_sync(mask, value, emulator::lane() ^ distance);
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto votes = emulator::exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}

inline void atomicOr(unsigned* word, unsigned bits) { *word |= bits; }
template <class T>
T atomicAdd(T* word, T addend) {
  return __atomic_fetch_add(word, addend, __ATOMIC_RELAXED);
}
inline unsigned atomicCAS(unsigned* word, unsigned expected, unsigned value) {
  __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}
inline unsigned __cvta_generic_to_shared(const void* address) {
  return static_cast<const char*>(address) - emulator::machine->shared_memory;
}

auto min(auto a, auto b) { return decltype(a + b)(b) < a ? b : a; }
auto max(auto a, auto b) { return decltype(a + b)(b) > a ? b : a; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned word = 0;
  for (int i = 0; i < 4; ++i)
    word |= ((1ull * high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return word;
}
inline unsigned atomicInc(unsigned* word, unsigned last) {
  unsigned old = *word;
  while (!__atomic_compare_exchange_n(word, &old, old >= last ? 0 : old + 1, false,
                                      __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
  }
  return old;
}
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return __uint128_t(a) * b >> 64;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) << (shift & 31) >> 32;
}

#define UNARY(name)                                                \
  inline float name##f(float x) { return __builtin_##name##f(x); } \
  inline float name(float x) { return name##f(x); }                \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                           \
  inline float name##f(float a, float b) { return __builtin_##name##f(a, b); } \
  inline float name(float a, float b) { return name##f(a, b); }                \
  inline double name(double a, double b) { return __builtin_##name(a, b); }
// clang-format off
UNARY(fabs) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(log2) UNARY(log10)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(erf) UNARY(erfc)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(trunc) UNARY(exp2)
BINARY(fmin) BINARY(fmax) BINARY(pow) BINARY(fmod) BINARY(atan2) BINARY(hypot) BINARY(copysign)
BINARY(nextafter)
#undef UNARY
#undef BINARY
inline float frexp(float x, int* exponent) { return __builtin_frexpf(x, exponent); }
inline double frexp(double x, int* exponent) { return __builtin_frexp(x, exponent); }

inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
// clang-format on
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fsub_rn(float a, float b) { return a - b; }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __uint_as_float(bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

inline long long __double2ll_rz(double x) {
  return x >= 0x1p63 ? __LONG_LONG_MAX__ : x > -0x1p63 ? (long long)x : -__LONG_LONG_MAX__ - 1;
}
inline int __double2int_rz(double x) { return fmin(fmax(x, -0x1p31), 0x1p31 - 1); }
inline long long __float2ll_rz(float x) { return __double2ll_rz(x); }
inline int __float2int_rz(float x) { return __double2int_rz(x); }
inline unsigned __float2uint_rn(float x) { return fmin(fmax(rint(double(x)), 0.0), 0x1p32 - 1); }

// The instructions that stand in the kernels as `asm("name ..." : operands)`, under their names.
namespace instruction {

inline float flushed(float x) { return fabsf(x) < __FLT_MIN__ ? copysignf(0, x) : x; }
inline float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline float from_bfloat(unsigned short bits) { return __uint_as_float(unsigned(bits) << 16); }
inline unsigned to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
inline unsigned to_bfloat(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline void ex2_approx_ftz_f32(float& x) { x = flushed(__builtin_exp2f(flushed(x))); }
inline void rcp_approx_ftz_f32(float& x) { x = flushed(1 / flushed(x)); }
inline void div_full_f32(float& a, float b) { a /= b; }
inline void cvt_f32_f16(float& wide, unsigned short bits) { wide = from_half(bits); }
inline void cvt_rn_f16x2_f32(unsigned& pair, float high, float low) {
  pair = to_half(high) << 16 | to_half(low);
}
inline void cvt_rn_bf16x2_f32(unsigned& pair, float high, float low) {
  pair = to_bfloat(high) << 16 | to_bfloat(low);
}
inline void fma_rn_f16x2(unsigned& d, unsigned a, unsigned b, unsigned c) {
  cvt_rn_f16x2_f32(d, fmaf(from_half(a >> 16), from_half(b >> 16), from_half(c >> 16)),
                   fmaf(from_half(a), from_half(b), from_half(c)));
}
inline void fma_rn_bf16x2(unsigned& d, unsigned a, unsigned b, unsigned c) {
  cvt_rn_bf16x2_f32(d, fmaf(from_bfloat(a >> 16), from_bfloat(b >> 16), from_bfloat(c >> 16)),
                    fmaf(from_bfloat(a), from_bfloat(b), from_bfloat(c)));
}
inline void max_f16x2(unsigned& a, unsigned b) {
  cvt_rn_f16x2_f32(a, fmaxf(from_half(a >> 16), from_half(b >> 16)),
                   fmaxf(from_half(a), from_half(b)));
}
inline void max_bf16x2(unsigned& a, unsigned b) {
  cvt_rn_bf16x2_f32(a, fmaxf(from_bfloat(a >> 16), from_bfloat(b >> 16)),
                    fmaxf(from_bfloat(a), from_bfloat(b)));
}
inline void max_NaN_f32(float& a, float b) { a = a != a || b != b ? a + b : fmaxf(a, b); }
inline void min_NaN_f32(float& a, float b) { a = a != a || b != b ? a + b : fminf(a, b); }

// Sm89's, so it is never called.
void cvt_rn_satfinite_e4m3x2_f32(unsigned short& pair, float high, float low);

}  // namespace instruction
