// Logarithms, and the circular, inverse and hyperbolic functions. Where they are Highway's, which
// are right inside their domains, this adds what lies at and beyond the ends.

#if defined(TENFUSE_CPU_KERNELS_ELEMENTARY_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TENFUSE_CPU_KERNELS_ELEMENTARY_INL
#undef TENFUSE_CPU_KERNELS_ELEMENTARY_INL
#else
#define TENFUSE_CPU_KERNELS_ELEMENTARY_INL
#endif

#include "cpu/kernels/math-inl.hpp"
#include "hwy/contrib/math/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {

template <class P>
using LimitsOf = std::numeric_limits<typename P::Lane>;

// On the scalar target, Highway loses the sign of a zero result.
TENFUSE_PACK_FUNCTION(floor, hn::CopySign(hn::Floor(a), a))
TENFUSE_PACK_FUNCTION(ceil, hn::CopySign(hn::Ceil(a), a))
TENFUSE_PACK_FUNCTION(round, hn::CopySign(hn::Round(a), a))
TENFUSE_PACK_FUNCTION(trunc, hn::CopySign(hn::Trunc(a), a))
TENFUSE_PACK_FUNCTION(copysign, hn::CopySign(a, b))
TENFUSE_PACK_FUNCTION(is_nan, hn::IfThenElseZero(hn::IsNaN(a), hn::Set(tag, 1)))
TENFUSE_PACK_FUNCTION(is_finite, hn::IfThenElseZero(hn::IsFinite(a), hn::Set(tag, 1)))
TENFUSE_PACK_FUNCTION(bitwise_invert, hn::Not(a))
TENFUSE_PACK_FUNCTION(asin, hn::Asin(tag, a))
TENFUSE_PACK_FUNCTION(acos, hn::Acos(tag, a))
TENFUSE_PACK_FUNCTION(atan, hn::Atan(tag, a))
TENFUSE_PACK_FUNCTION(hypot, hn::Hypot(tag, a, b))
TENFUSE_PACK_FUNCTION(asinh, hn::IfThenElse(hn::IsFinite(a), hn::Asinh(tag, a), a))
TENFUSE_PACK_FUNCTION(acosh_from_one, hn::IfThenElse(hn::IsFinite(a), hn::Acosh(tag, a), a))
TENFUSE_PACK_FUNCTION(positive_log, hn::Log(tag, a))

template <class P>
HWY_INLINE P acosh(const P& x) {
  return where_less(x, 1, LimitsOf<P>::quiet_NaN(), acosh_from_one(x));
}

/// A logarithm of any `x`, from one that is right where `x` is positive and finite.
template <class P>
HWY_INLINE P with_ends_of_log(const P& x, const P& inside) {
  using Limits = LimitsOf<P>;
  const P finite = where_less(x, 0, Limits::quiet_NaN(), inside);
  return where_less(abs(x), Limits::denorm_min(), -Limits::infinity(),
                    where_less(x, Limits::infinity(), finite, x));
}

template <class P>
HWY_INLINE P log(const P& x) {
  return with_ends_of_log(x, positive_log(x));
}

/// The second term makes up for the rounding of 1 + x.
template <class P>
HWY_INLINE P log1p(const P& x) {
  const P y = x + 1;
  return copysign(with_ends_of_log(y, positive_log(y) + (x - (y - 1)) / y), x);
}

/// x = 2^exponent * m, with m within a factor of sqrt 2 of 1.
template <class P>
struct Split {
  P exponent;
  P log_m;
};

template <class P>
HWY_INLINE Split<P> split_for_log(const P& x) {
  using T = typename P::Lane;
  constexpr int kMantissa = hwy::MantissaBits<T>();
  const Tag<T> tag;
  const hn::RebindToSigned<Tag<T>> whole;
  const auto lowest = hn::BitCast(whole, hn::Set(tag, std::numbers::sqrt2_v<T> / 2));
  const P normal = where_less(x, LimitsOf<P>::min(), x * 0x1p64, x);
  P exponent, m;
  for (int i = 0; i < P::kParts; ++i) {
    const auto bits = hn::BitCast(whole, normal.part[i]);
    const auto power = hn::ShiftRight<kMantissa>(hn::Sub(bits, lowest));
    exponent.part[i] = hn::ConvertTo(tag, power);
    m.part[i] = hn::BitCast(tag, hn::Sub(bits, hn::ShiftLeft<kMantissa>(power)));
  }
  return {where_less(x, LimitsOf<P>::min(), exponent - 64, exponent), positive_log(m)};
}

// The exponent is kept apart, so that these two are exact for the powers of their base.

template <class P>
HWY_INLINE P log2(const P& x) {
  const Split<P> parts = split_for_log(x);
  return with_ends_of_log(x, fma(parts.log_m, std::numbers::log2e, parts.exponent));
}

template <class P>
HWY_INLINE P log10(const P& x) {
  // log10(2) in two parts, of which the first times an exponent is exact.
  constexpr double kHigh = 0.301025390625, kLow = 4.605038981195214e-06;
  const Split<P> parts = split_for_log(x);
  const P rest = fma(parts.log_m, std::numbers::log10e, parts.exponent * kLow);
  return with_ends_of_log(x, fma(parts.exponent, kHigh, rest));
}

template <class P>
HWY_INLINE P exp2(const P& x) {
  using C = ConstantsOf<P>;
  constexpr double kLimit = C::kExpLimit * std::numbers::log2e;
  const P bounded = clamp(x, -kLimit, kLimit);
  const P rounded = bounded + C::kRounder;
  const P whole = rounded - C::kRounder;
  // As in exp, the power of two is applied in two halves.
  const P half = fma(whole, 0.5, C::kRounder);
  return exp_near_zero((bounded - whole) * std::numbers::ln2) * power_of_two(half) *
         power_of_two(rounded - (half - C::kRounder));
}

/// (exp(x) - 1) / 4, which is still finite where sinh and cosh overflow.
template <class P>
HWY_INLINE P quarter_expm1(const P& x) {
  using C = ConstantsOf<P>;
  const Reduced<P> parts = reduce_by_log2(clamp(x, -40, C::kExpInfinity + std::numbers::ln2));
  const P scale = power_of_two(parts.rounded - 2);
  const P small = fma(polynomial(parts.r, C::kExp), parts.r * parts.r, parts.r);
  return fma(small, scale, scale - 0.25);
}

/// Below it, expm1(x) and sinh(x) are x, a quarter of which might be subnormal.
inline constexpr double kNearZero = 0x1p-60;

template <class P>
HWY_INLINE P expm1(const P& x) {
  return where_less(abs(x), kNearZero, x, quarter_expm1(x) * 4);
}

template <class P>
HWY_INLINE P sinh(const P& x) {
  const P quarter = quarter_expm1(abs(x));
  const P half = quarter + quarter;
  return where_less(abs(x), kNearZero, x, copysign(half + quarter / (half + 0.5), x));
}

template <class P>
HWY_INLINE P cosh(const P& x) {
  const P half_exp = fma(quarter_expm1(abs(x)), 2, 0.5);
  return half_exp + splat<P>(0.25) / half_exp;
}

template <class P>
HWY_INLINE P atanh(const P& x) {
  const P a = abs(x);
  return copysign(log1p((a + a) / (splat<P>(1) - a)) * 0.5, x);
}

/// `sine_after` takes angles below this: fewer than 2^10 quarter turns.
inline constexpr double kLargestAngle = 1000;

template <class T>
struct Circle;

// pi / 2 is in parts, of which all but the last give exact products with a count of quarter turns.
// The rest are Taylor series in r^2 for |r| <= pi / 4: of sin(r) / r, and of cos(r).
template <>
struct Circle<float> {
  static constexpr float kQuarterTurn[] = {0x1.9218p0f, 0x1.ed5p-14f, 0x1.10bp-30f,
                                           0x1.184698p-44f};
  static constexpr float kSine[] = {1, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880};
  static constexpr float kCosine[] = {1, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320};
};

template <>
struct Circle<double> {
  static constexpr double kQuarterTurn[] = {0x1.921fb54442cp0, 0x1.18469898cc4p-44,
                                            0x1.1701b839a252p-88};
  // clang-format off
  static constexpr double kSine[] = {
      1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800, 1. / 6227020800,
      -1. / 1307674368000, 1. / 355687428096000};
  static constexpr double kCosine[] = {
      1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800, 1. / 479001600,
      -1. / 87178291200, 1. / 20922789888000};
  // clang-format on
};

/// sin(x + kTurns * pi / 2). Near a peak it is 1 less a small term, so it reaches 1 and never
/// passes it, which one polynomial over half a turn cannot promise.
template <int kTurns, class P>
HWY_INLINE P sine_after(const P& x) {
  using T = typename P::Lane;
  // Adding it rounds to an integer, and leaves the quadrant in the two lowest bits.
  constexpr double kRounder = (kIsSingle<P> ? 0x1.8p23 : 0x1.8p52) + kTurns;
  const P rounded = fma(x, 2 * std::numbers::inv_pi, kRounder);
  const P turns = rounded - kRounder;
  P r = x;
  for (const T part : Circle<T>::kQuarterTurn) r = fma(turns, -part, r);
  const P sine = r * polynomial(r * r, Circle<T>::kSine);
  P result = polynomial(r * r, Circle<T>::kCosine);

  const Tag<T> tag;
  const hn::RebindToUnsigned<Tag<T>> bits;
  for (int i = 0; i < P::kParts; ++i) {
    const auto quadrant = hn::BitCast(bits, rounded.part[i]);
    const auto is_odd = hn::RebindMask(tag, hn::TestBit(quadrant, hn::Set(bits, 1)));
    const auto sign = hn::ShiftLeft<8 * sizeof(T) - 1>(hn::ShiftRight<1>(quadrant));
    result.part[i] =
        hn::Xor(hn::IfThenElse(is_odd, result.part[i], sine.part[i]), hn::BitCast(tag, sign));
  }
  return result;
}

/// |a / b|, but 0 for two zeros and 1 for two infinities.
TENFUSE_PACK_FUNCTION(steepness,
                      hn::IfThenElse(hn::Eq(hn::Abs(a), hn::Abs(b)),
                                     hn::IfThenZeroElse(hn::Eq(a, hn::Zero(tag)), hn::Set(tag, 1)),
                                     hn::Abs(hn::Div(a, b))))

template <class P>
HWY_INLINE P atan2(const P& y, const P& x) {
  const P angle = atan(steepness(y, x));
  const P beyond = splat<P>(std::numbers::pi) - angle;
  return copysign(where_less(copysign(splat<P>(1), x), 0, beyond, angle), y);
}

/// |a - b|, but 0 for equal infinities.
TENFUSE_PACK_FUNCTION(distance, hn::IfThenZeroElse(hn::Eq(a, b), hn::Abs(hn::Sub(a, b))))

template <class P>
HWY_INLINE P logaddexp(const P& a, const P& b) {
  return larger(a, b) + log1p(exp(negative(distance(a, b))));
}

}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
