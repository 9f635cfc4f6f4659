// Exponentials and what is built on them. The float32 coefficients are minimax fits, and the
// float64 ones Chebyshev fits, over the ranges that are given. tests/cpu/accuracy_test.cpp holds
// each function to the error that docs/cpu.md states.

#if defined(TENFUSE_CPU_KERNELS_MATH_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TENFUSE_CPU_KERNELS_MATH_INL
#undef TENFUSE_CPU_KERNELS_MATH_INL
#else
#define TENFUSE_CPU_KERNELS_MATH_INL
#endif

#include <numbers>

#include "cpu/kernels/pack-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {

template <class T>
struct Constants;

template <>
struct Constants<float> {
  /// Adding it rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
  static constexpr float kRounder = 0x1.8p23f + 127;
  /// The first has trailing zeros, so that its product with n is exact.
  static constexpr float kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;
  /// The arguments of exp whose exponent fields are all zeros and all ones.
  static constexpr float kExpZero = -88.03f, kExpInfinity = 88.73f;
  /// Beyond it, exp is 0 or infinity even with subnormal numbers.
  static constexpr float kExpLimit = 105;
  /// (e^r - 1 - r) / r^2 for |r| <= log(2) / 2.
  static constexpr float kExp[] = {0.49999997f, 0.166665465f, 0.0416674353f, 0.00836626533f,
                                   0.00138706749f};
  /// 2^r for |r| <= 1/2.
  static constexpr float kExp2[] = {1.f,           0.693147004f,   0.240222469f,
                                    0.0555071123f, 0.00967129413f, 0.0013269406f};
  /// erf(x) / x - 1 in x^2, for |x| <= 1.
  static constexpr float kErf[] = {0.128379166f,  -0.37612626f,    0.112835787f,   -0.0268533472f,
                                   0.0051871622f, -0.00079978531f, 7.80690316e-05f};
  /// Where exp(-a^2 / 2) reaches `kExpZero`.
  static constexpr float kGaussianLimit = 13.25f;
  /// `tail_ratio` as a fraction, fitted to 2e-8 up to 1, and loosening to 2e-5 at that limit.
  static constexpr float kTailAbove[] = {0.5f, 0.32933864f, 0.101472914f, 0.0129388608f};
  static constexpr float kTailBelow[] = {1.f, 1.45656085f, 0.865126669f, 0.253767043f,
                                         0.0324535109f};
};

template <>
struct Constants<double> {
  static constexpr double kRounder = 0x1.8p52 + 1023;
  static constexpr double kLog2High = 6.93147180369123816490e-01;
  static constexpr double kLog2Low = 1.90821492927058770002e-10;
  static constexpr double kExpZero = -709.09, kExpInfinity = 709.79;
  static constexpr double kExpLimit = 746;
  // clang-format off
  static constexpr double kExp[] = {
      0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326136, 0.001388888888888375,
      0.00019841269874815834, 2.480158732554432e-05, 2.7557255406285044e-06,
      2.7557273647451087e-07, 2.5105214474751413e-08, 2.0914685161418067e-09};
  static constexpr double kErf[] = {
      0.12837916709551256, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777,
      0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707,
      -1.492473690741966e-05, 1.6447424703317362e-06, -1.6208483801871705e-07,
      1.3720064546777686e-08, -7.795898827002142e-10};
  static constexpr double kGaussianLimit = 38;
  /// `tail_ratio(a) * (a + 5)` in (a - 5) / (a + 5), up to that limit.
  static constexpr double kTail[] = {
      0.769193049750063, -0.6653825028900568, 0.4953056159699744, -0.313533156671295,
      0.1650203661704895, -0.06911863870654726, 0.020795066797741506, -0.0029933767681178934,
      -0.0007978693760496965, 0.0005448990551012208, -5.937586319369767e-05,
      -4.9762818944859676e-05, 1.66817080194477e-05, 3.9810916716527455e-06,
      -2.770367409722471e-06, -3.3735897515446004e-07, 4.3455551452017027e-07,
      4.3658784470803284e-08, -6.68060839493076e-08, -1.0608696930107922e-08,
      7.687142926942085e-09, 2.2432847650742764e-09};
  // clang-format on
};

template <class P>
using ConstantsOf = Constants<typename P::Lane>;

template <class P>
inline constexpr bool kIsSingle = std::is_same_v<typename P::Lane, float>;

/// 2^n from `n + kRounder`.
TENFUSE_PACK_FUNCTION(power_of_two,
                      hn::BitCast(tag, hn::ShiftLeft<hwy::MantissaBits<typename P::Lane>()>(
                                           hn::BitCast(hn::RebindToUnsigned<decltype(tag)>(), a))))

template <class P>
HWY_INLINE P clamp(const P& x, double low, double high) {
  return at_most(at_least(x, low), high);
}

/// x = n log(2) + r.
template <class P>
struct Reduced {
  P rounded;  ///< n + kRounder.
  P r;
};

template <class P>
HWY_INLINE Reduced<P> reduce_by_log2(const P& x) {
  using C = ConstantsOf<P>;
  const P rounded = fma(x, std::numbers::log2e, C::kRounder);
  const P n = rounded - C::kRounder;
  return {rounded, fma(n, -C::kLog2Low, fma(n, -C::kLog2High, x))};
}

template <class P>
HWY_INLINE P exp_near_zero(const P& r) {
  return fma(fma(polynomial(r, ConstantsOf<P>::kExp), r, 1), r, 1);
}

/// exp for x up to `kExpInfinity`. It flushes subnormal results, which are slow, to zero.
template <class P>
HWY_INLINE P exp_flushed(const P& x) {
  const Reduced<P> parts = reduce_by_log2(at_least(x, ConstantsOf<P>::kExpZero));
  return exp_near_zero(parts.r) * power_of_two(parts.rounded);
}

/// 2^(x * scale), from -127 up. The product is not rounded before its integer part is taken off.
template <class P>
HWY_INLINE P single_exp2(const P& x, double scale) {
  using C = Constants<float>;
  const P rounded = fma(x, scale, C::kRounder);
  const P r = fma(x, scale, splat<P>(C::kRounder) - rounded);
  return polynomial(r, C::kExp2) * power_of_two(rounded);
}

/// As `exp_flushed`, but shorter, for an x that has been rounded already: its own error grows with
/// |x|, more slowly than the effect of that rounding.
template <class P>
HWY_INLINE P exp_of_rounded(const P& x) {
  if constexpr (kIsSingle<P>) {
    return single_exp2(at_least(x, ConstantsOf<P>::kExpZero), std::numbers::log2e);
  } else {
    return exp_flushed(x);
  }
}

template <class P>
HWY_INLINE P exp(const P& x) {
  using C = ConstantsOf<P>;
  const Reduced<P> parts = reduce_by_log2(clamp(x, -C::kExpLimit, C::kExpLimit));
  // 2^n may be out of range where the result is not, so it is applied in two halves.
  const P half = fma(parts.rounded - C::kRounder, 0.5, C::kRounder);
  const P rest = parts.rounded - (half - C::kRounder);
  return exp_near_zero(parts.r) * power_of_two(half) * power_of_two(rest);
}

template <class P>
HWY_INLINE P tanh(const P& x) {
  const P a = at_most(abs(x), 20);
  const Reduced<P> parts = reduce_by_log2(a + a);
  const P scale = power_of_two(parts.rounded);
  const P small = fma(polynomial(parts.r, ConstantsOf<P>::kExp), parts.r * parts.r, parts.r);
  const P expm1 = fma(small, scale, scale - 1);
  return with_sign_of(expm1 / (expm1 + 2), x);
}

/// `numerator / (1 + exp(exponent))`.
template <class P>
HWY_INLINE P over_one_plus_exp(const P& numerator, const P& exponent) {
  return numerator / (exp_flushed(at_most(exponent, ConstantsOf<P>::kExpInfinity)) + 1);
}

template <class P>
HWY_INLINE P relu(const P& x) {
  return at_least(x, 0);
}

template <class P>
HWY_INLINE P sigmoid(const P& x) {
  return over_one_plus_exp(splat<P>(1), negative(x));
}

template <class P>
HWY_INLINE P silu(const P& x) {
  return over_one_plus_exp(x, negative(x));
}

/// The derivative of `x * sigmoid(v)`, given v and `x * v'`.
template <class P>
HWY_INLINE P gate_slope(const P& v, const P& x_times_slope) {
  const P e = exp_flushed(negative(abs(v)));
  const P upper = splat<P>(1) / (e + 1);
  const P lower = e * upper;
  return fma(lower * upper, x_times_slope, where_less(v, 0, lower, upper));
}

// 1 + tanh(u) is 2 sigmoid(2u), which does not cancel; these are the coefficients of 2u.
inline constexpr double kGeluLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
inline constexpr double kGeluCubic = kGeluLinear * 0.044715;

template <class P>
HWY_INLINE P gelu_tanh(const P& x) {
  return over_one_plus_exp(x, x * fma(x * x, -kGeluCubic, -kGeluLinear));
}

template <class P>
HWY_INLINE P gelu_tanh_slope(const P& unbounded) {
  const P x = clamp(unbounded, -40, 40);
  const P square = x * x;
  return gate_slope(x * fma(square, kGeluCubic, kGeluLinear),
                    x * fma(square, 3 * kGeluCubic, kGeluLinear));
}

// The normal distribution's tail beyond `a` is `gaussian(a) * tail_ratio(a)`, for `a` from 0 to
// `kGaussianLimit`. Working from the tail avoids 1 + erf(x), which cancels for negative x.

template <class P>
HWY_INLINE P gaussian(const P& a) {
  const P square = a * a;
  // Without a fused multiply-add, the short form would round so large an exponent once more.
  if constexpr (kIsSingle<P> && HWY_NATIVE_FMA) {
    return single_exp2(square, -std::numbers::log2e / 2);
  } else {
    return exp_flushed(square * -0.5);
  }
}

template <class P>
HWY_INLINE P tail_ratio(const P& a) {
  using C = ConstantsOf<P>;
  if constexpr (kIsSingle<P>) {
    return polynomial(a, C::kTailAbove) / polynomial(a, C::kTailBelow);
  } else {
    return polynomial((a - 5) / (a + 5), C::kTail) / (a + 5);
  }
}

template <class P>
HWY_INLINE P erf(const P& x) {
  const P size = abs(x);
  const P near = at_most(size, 1);
  const P far = at_most(size * std::numbers::sqrt2, ConstantsOf<P>::kGaussianLimit);
  return with_sign_of(
      where_less(size, 1, fma(polynomial(near * near, ConstantsOf<P>::kErf), near, near),
                 fma(tail_ratio(far) * -2, gaussian(far), 1)),
      x);
}

template <class P>
HWY_INLINE P gelu(const P& x) {
  const P a = at_most(abs(x), ConstantsOf<P>::kGaussianLimit);
  const P weight = tail_ratio(a) * a;
  const P density = gaussian(a);
  return subtract_product(at_least(x, 0), weight, density);
}

template <class P>
HWY_INLINE P gelu_slope(const P& x) {
  constexpr double kDensity = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
  const P a = at_most(abs(x), ConstantsOf<P>::kGaussianLimit);
  const P on_the_left = fma(a, -kDensity, tail_ratio(a)) * gaussian(a);
  return where_less(x, 0, on_the_left, splat<P>(1) - on_the_left);
}

}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
