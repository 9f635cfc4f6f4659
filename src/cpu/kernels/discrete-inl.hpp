// The binary ops that work in whole steps: on bits, by floored division, and from float to float.

#if defined(TENFUSE_CPU_KERNELS_DISCRETE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TENFUSE_CPU_KERNELS_DISCRETE_INL
#undef TENFUSE_CPU_KERNELS_DISCRETE_INL
#else
#define TENFUSE_CPU_KERNELS_DISCRETE_INL
#endif

#include <bit>

#include "cpu/kernels/elementary-inl.hpp"
#include "cpu/kernels/kernels.hpp"
#include "tenfuse/scalar.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {

TENFUSE_PACK_FUNCTION(bitwise_and, hn::And(a, b))
TENFUSE_PACK_FUNCTION(bitwise_or, hn::Or(a, b))
TENFUSE_PACK_FUNCTION(bitwise_xor, hn::Xor(a, b))
TENFUSE_PACK_FUNCTION(shift_left, hn::Shl(a, b))
TENFUSE_PACK_FUNCTION(shift_right, hn::Shr(a, b))

/// Highway leaves a shift open unless its count is from 0 to the last bit.
template <bool kLeft, class P>
HWY_INLINE P shift(const P& x, const P& count) {
  constexpr int kLast = 8 * sizeof(typename P::Lane) - 1;
  const P excess = at_least(count, 0) - kLast;
  const P is_inside = where_less(count, 0, 0, where_less(excess, 1, -1, 0));
  const P bounded = where_less(is_inside, 0, count, kLast);
  return kLeft ? bitwise_and(shift_left(x, bounded), is_inside) : shift_right(x, bounded);
}

/// The quotient, rounded down, or what that leaves over. No instruction set divides vectors of
/// integers.
template <bool kRemainder, std::integral T>
T floored(T a, T b) {
  if (b == 0) return 0;
  if (b == -1) return kRemainder ? 0 : static_cast<T>(-static_cast<std::make_unsigned_t<T>>(a));
  const T rest = a % b;
  const bool is_past = rest != 0 && (rest < 0) != (b < 0);
  return kRemainder ? rest + (is_past ? b : 0) : a / b - (is_past ? 1 : 0);
}

template <bool kRemainder, class T>
struct IntegerDivision {
  static void chunk(T* target, const T* a, const T* b, const T* /*c*/) {
#pragma GCC unroll 1
    for (int64_t i = 0; i < kChunk; ++i) target[i] = floored<kRemainder>(a[i], b[i]);
  }
};

/// A fused multiply-add gives the exact remainder, while the quotient is small enough to be exact.
/// The op's definition takes the other lanes.
template <bool kRemainder, AnyPack P>
HWY_INLINE P floored(const P& a, const P& b) {
  using T = typename P::Lane;
  constexpr T kLimit = HWY_TARGET == HWY_SCALAR ? 0 : 1 / LimitsOf<P>::epsilon();
  const P guess = floor(a / b);
  const P past = subtract_product(a, guess, b) * copysign(splat<P>(1), b);
  const P quotient = where_less(past, 0, guess - 1, guess);
  const P result = kRemainder ? copysign(subtract_product(a, quotient, b), b) : quotient;
  const P size = where_less(abs(b), LimitsOf<P>::infinity(), abs(guess), kLimit);
  if (hn::AllTrue(Tag<T>(), hn::Lt(size.part[0], hn::Set(Tag<T>(), kLimit)))) return result;
  T lanes[4][P::kSize];
  store(a, lanes[0]);
  store(b, lanes[1]);
  store(size, lanes[2]);
  store(result, lanes[3]);
  for (int64_t i = 0; i < P::kSize; ++i) {
    if (lanes[2][i] < kLimit) continue;
    constexpr BinaryOp kOp = kRemainder ? BinaryOp::Remainder : BinaryOp::FloorDivide;
    lanes[3][i] = static_cast<T>(eval(kOp, lanes[0][i], lanes[1][i]));
  }
  return load<P>(lanes[3]);
}

/// Neighbouring floats of one sign have neighbouring bits.
template <DType kDType, class Bits, class T>
struct NextAfter {
  static Bits encode(T x) {
    if constexpr (sizeof(Bits) == sizeof(T)) return std::bit_cast<Bits>(x);
    Bits bits = 0;
    Scalar(x).store(&bits, kDType);
    return bits;
  }

  static T decode(Bits bits) {
    if constexpr (sizeof(Bits) == sizeof(T)) return std::bit_cast<T>(bits);
    return static_cast<T>(Scalar::load(&bits, kDType).to_double());
  }

  static void chunk(T* target, const T* from, const T* to, const T* /*c*/) {
    constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);
    T values[kChunk];
    for (int64_t i = 0; i < kChunk; ++i) {
      const T a = from[i], b = to[i];
      const Bits first = b < 0 ? kSign | 1 : 1;
      const Bits next = encode(a) + ((a < b) == (a > 0) ? 1 : -1);
      const T moved = decode(a == 0 ? first : next);
      values[i] = a < b || a > b ? moved : a == b ? b : a + b;
    }
    std::memcpy(target, values, sizeof(values));
  }
};

}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
