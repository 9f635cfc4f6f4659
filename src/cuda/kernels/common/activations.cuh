#pragma once

// The activations and their slopes, in float32 without a branch: an epilogue is free only while it
// is shorter than a tile's main loop. Each keeps its relative accuracy in the negative tail, which
// rules out `1 + erf(x)` and `1 + tanh(x)`.

#include "common/numeric.cuh"

// What a program's outputs can show.
enum class Accuracy {
  Full,  // A few units in float32's last place.
  Half,  // Under a third of float16's rounding error.
};

constexpr double kLog2E = 1.4426950408889634;
constexpr double kSqrtHalf = 0.7071067811865476;
constexpr double kNormalPeak = 0.3989422804014327;
// gelu_tanh(x) = x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x)).
constexpr double kGeluLinear = 1.5957691216057308;
constexpr double kGeluCubic = 0.044715 * kGeluLinear;

// One instruction each, good to 2 and 1 units in the last place.
__forceinline__ float exp2_approximate(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__forceinline__ float reciprocal_approximate(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Good to 2 units in the last place. It has no branch, and by one number it is two multiplications.
__forceinline__ float divide_approximate(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The coefficients run from the highest power down.
template <class... Rest>
__forceinline__ float polynomial(float x, float highest, Rest... rest) {
  float value = highest;
  ((value = fmaf(value, x, rest)), ...);
  return value;
}

template <Accuracy kAccuracy>
struct Activations {
  static constexpr bool kCheap = kAccuracy == Accuracy::Half;

  static __forceinline__ float sigmoid(float x) {
    return reciprocal_approximate(1.f + (kCheap ? exp2_approximate(x * float(-kLog2E)) : expf(-x)));
  }
  static __forceinline__ double sigmoid(double x) { return 1 / (1 + ::exp(-x)); }

  static __forceinline__ float tanh(float x) {
    if constexpr (!kCheap) return tanhf(x);
    // The difference cancels near 0, where x itself is the better answer.
    const float away =
        fmaf(-2.f, reciprocal_approximate(1.f + exp2_approximate(x * float(2 * kLog2E))), 1.f);
    return fabsf(x) < 0x1p-7f ? x : away;
  }
  static __forceinline__ double tanh(double x) { return ::tanh(x); }

  template <class T>
  static __forceinline__ T silu(T x) {
    return x * sigmoid(x);
  }

  template <class T>
  static __forceinline__ T silu_slope(T x) {
    const T gate = sigmoid(x);
    return fma(x, gate * complement(gate, x), gate);
  }

  template <class T>
  static __forceinline__ T gelu(T x) {
    return x * normal_distribution(x);
  }

  template <class T>
  static __forceinline__ T gelu_slope(T x) {
    return fma(x * T(kNormalPeak), bell(x), normal_distribution(x));
  }

  template <class T>
  static __forceinline__ T gelu_tanh(T x) {
    return x * gelu_tanh_gate(x);
  }

  template <class T>
  static __forceinline__ T gelu_tanh_slope(T x) {
    // The gate is flat long before this, and a larger square would give 0 * infinity.
    const T square = fmin(x * x, T(1e4));
    const T gate = gelu_tanh_gate(x);
    const T gate_slope = gate * complement(gate, x * fma(square, T(kGeluCubic), T(kGeluLinear)));
    return fma(x, gate_slope * fma(square, T(3 * kGeluCubic), T(kGeluLinear)), gate);
  }

 private:
  // 1 - gate, where gate is sigmoid(x). The subtraction loses the digits of a gate near 1.
  template <class T>
  static __forceinline__ T complement(T gate, T x) {
    return kCheap ? 1 - gate : sigmoid(-x);
  }

  template <class T>
  static __forceinline__ T gelu_tanh_gate(T x) {
    if constexpr (kCheap && kSame<T, float>) {
      const float scale = fmaf(x * x, float(-kLog2E * kGeluCubic), float(-kLog2E * kGeluLinear));
      return reciprocal_approximate(1.f + exp2_approximate(x * scale));
    } else {
      return sigmoid(x * fma(x * x, T(kGeluCubic), T(kGeluLinear)));
    }
  }

  // exp(-x * x / 2).
  static __forceinline__ float bell(float x) {
    if constexpr (kCheap) return exp2_approximate(x * x * float(-kLog2E / 2));
    // The square's rounding error would grow with the exponent, so it is put back.
    const float bounded = fminf(fabsf(x), 16.f);
    const float square = __fmul_rn(bounded, bounded);
    const float rough = expf(-0.5f * square);
    return fmaf(-0.5f * rough, fmaf(bounded, bounded, -square), rough);
  }
  static __forceinline__ double bell(double x) { return ::exp(-0.5 * x * x); }

  // The normal distribution's mass beyond |x|. Both polynomials are minimax fits of its relative
  // error: 1.6e-4 up to 4 (1e-3 at 5, where the mass is 3e-7), and 6e-8 everywhere.
  static __forceinline__ float normal_tail(float x) {
    if constexpr (kCheap) {
      return exp2_approximate(polynomial(fabsf(x), -0.00031474849f, 0.00582256181f, -0.0484744894f,
                                         -0.463263168f, -1.1500046f, -1.f));
    }
    const float t = reciprocal_approximate(fmaf(0.25f, fabsf(x), 1.f));
    return bell(x) * t *
           polynomial(t, 0.0251748162f, -0.150110403f, 0.290468825f, -0.199212651f, 0.197133426f,
                      0.0349421048f, 0.10321772f, 0.0985933005f, 0.0997928302f);
  }

  static __forceinline__ float normal_distribution(float x) {
    const float tail = normal_tail(x);
    return x > 0 ? 1.f - tail : tail;
  }
  static __forceinline__ double normal_distribution(double x) { return 0.5 * erfc(-kSqrtHalf * x); }
};
