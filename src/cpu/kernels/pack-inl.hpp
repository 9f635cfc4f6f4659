// Highway's kind of include guard: it lets this file in once for each target.
#if defined(TENFUSE_CPU_KERNELS_PACK_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TENFUSE_CPU_KERNELS_PACK_INL
#undef TENFUSE_CPU_KERNELS_PACK_INL
#else
#define TENFUSE_CPU_KERNELS_PACK_INL
#endif

#include <cstring>
#include <limits>
#include <type_traits>

#include "cpu/kernels/targets.hpp"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using Tag = hn::ScalableTag<T>;
template <class T>
using Vector = hn::Vec<Tag<T>>;
template <class T>
inline constexpr int64_t kLanes = HWY_MAX_LANES_D(Tag<T>);

/// The type that arithmetic on a stored float runs in.
template <class Stored>
using Computed = std::conditional_t<sizeof(Stored) == 2, float, Stored>;

template <class Stored>
HWY_INLINE Vector<Computed<Stored>> load_widened(const Stored* source) {
  const Tag<Computed<Stored>> tag;
  if constexpr (sizeof(Stored) == 2) {
    return hn::PromoteTo(tag, hn::LoadU(hn::Rebind<Stored, Tag<float>>(), source));
  } else {
    return hn::LoadU(tag, source);
  }
}

template <class Stored>
HWY_INLINE void store_narrowed(Vector<Computed<Stored>> value, Stored* target) {
  const hn::Rebind<Stored, Tag<Computed<Stored>>> tag;
  if constexpr (sizeof(Stored) == 2) {
    hn::StoreU(hn::DemoteTo(tag, value), tag, target);
  } else {
    hn::StoreU(value, tag, target);
  }
}

/// The first `count` lanes; the others are zero.
template <class Stored>
HWY_INLINE Vector<Computed<Stored>> load_part(const Stored* source, size_t count) {
  const Tag<Computed<Stored>> tag;
  if constexpr (sizeof(Stored) == 2) {
    return hn::PromoteTo(tag, hn::LoadN(hn::Rebind<Stored, Tag<float>>(), source, count));
  } else {
    return hn::LoadN(tag, source, count);
  }
}

template <class Stored>
HWY_INLINE void store_part(Vector<Computed<Stored>> value, Stored* target, size_t count) {
  const hn::Rebind<Stored, Tag<Computed<Stored>>> tag;
  // AVX2's masked stores are slow.
  if (HWY_TARGET == HWY_AVX2 && count == hn::Lanes(tag)) return store_narrowed(value, target);
  if constexpr (sizeof(Stored) == 2) {
    hn::StoreN(hn::DemoteTo(tag, value), tag, target, count);
  } else {
    hn::StoreN(value, tag, target, count);
  }
}

#if HWY_TARGET == HWY_AVX3
/// Each lane of `a` and `b` holds two bfloat16. It is beyond the target's baseline, so the compiler
/// is not told of it.
HWY_INLINE Vector<float> add_bfloat16_pairs(Vector<float> a, Vector<float> b, Vector<float> sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
}
#endif

/// Several vectors that take each step of a formula together. A polynomial is one long chain of
/// dependent instructions, and the processor cannot see far enough ahead to overlap such chains
/// unless they are interleaved in the code.
template <class T, int kCount>
struct Pack {
  using Lane = T;
  static constexpr int kParts = kCount;
  static constexpr int64_t kSize = kCount * kLanes<T>;
  Vector<T> part[kCount];

  // GCC copies a plain aggregate of this size through memory, 16 bytes at a time.
  HWY_INLINE Pack() {}
  HWY_INLINE Pack(const Pack& other) { *this = other; }
  HWY_INLINE Pack& operator=(const Pack& other) {  // NOLINT(bugprone-unhandled-self-assignment)
    TENFUSE_UNROLL
    for (int i = 0; i < kCount; ++i) part[i] = other.part[i];
    return *this;
  }
};

/// Enough chains to hide the latency of a multiply-add.
template <class T>
using WidePack = Pack<T, HWY_TARGET == HWY_SCALAR ? 1 : 4>;

template <class P>
concept AnyPack = P::kParts >
0;

template <AnyPack P, class Stored>
HWY_INLINE P load(const Stored* source) {
  P result;
  TENFUSE_UNROLL
  for (int i = 0; i < P::kParts; ++i) {
    result.part[i] = load_widened(source + i * kLanes<typename P::Lane>);
  }
  return result;
}

template <AnyPack P, class Stored>
HWY_INLINE void store(const P& value, Stored* target) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (std::is_same_v<Stored, hwy::bfloat16_t> && P::kParts % 2 == 0) {
    TENFUSE_UNROLL
    for (int i = 0; i < P::kParts; i += 2) {
      const auto pair = hn::OrderedDemote2To(Tag<Stored>(), value.part[i], value.part[i + 1]);
      hn::StoreU(pair, Tag<Stored>(), target + i * kLanes<float>);
    }
    return;
  }
#endif
  TENFUSE_UNROLL
  for (int i = 0; i < P::kParts; ++i) {
    store_narrowed(value.part[i], target + i * kLanes<typename P::Lane>);
  }
}

/// Reads only `count` elements; the other lanes are `padding`.
template <AnyPack P, class Stored>
HWY_INLINE P load_first(const Stored* source, int64_t count, typename P::Lane padding) {
  Stored padded[P::kSize];
  for (int64_t i = 0; i < P::kSize; i += kLanes<typename P::Lane>) {
    store_narrowed(hn::Set(Tag<typename P::Lane>(), padding), padded + i);
  }
  hwy::CopyBytes(source, padded, count * sizeof(Stored));
  return load<P>(padded);
}

template <AnyPack P, class Stored>
HWY_INLINE void store_first(const P& value, Stored* target, int64_t count) {
  Stored padded[P::kSize];
  store(value, padded);
  hwy::CopyBytes(padded, target, count * sizeof(Stored));
}

/// Part `i` of a pack, or a number in every lane.
template <AnyPack P, class Value>
HWY_INLINE Vector<typename P::Lane> part_of(const Value& value, int i) {
  if constexpr (std::is_arithmetic_v<Value>) {
    return hn::Set(Tag<typename P::Lane>(), static_cast<typename P::Lane>(value));
  } else {
    return value.part[i];
  }
}

/// Defines the function `name`, which gives `formula` for each part of the pack `a` and of the
/// pack or number `b`.
#define TENFUSE_PACK_FUNCTION(name, formula)                 \
  template <AnyPack P, class B = int>                        \
  HWY_INLINE P name(const P& first, const B& second = 0) {   \
    [[maybe_unused]] const Tag<typename P::Lane> tag;        \
    P result;                                                \
    TENFUSE_UNROLL                                           \
    for (int i = 0; i < P::kParts; ++i) {                    \
      [[maybe_unused]] const auto a = first.part[i];         \
      [[maybe_unused]] const auto b = part_of<P>(second, i); \
      result.part[i] = (formula);                            \
    }                                                        \
    return result;                                           \
  }

TENFUSE_PACK_FUNCTION(add, hn::Add(a, b))
TENFUSE_PACK_FUNCTION(subtract, hn::Sub(a, b))
TENFUSE_PACK_FUNCTION(multiply, hn::Mul(a, b))
TENFUSE_PACK_FUNCTION(divide, hn::Div(a, b))
TENFUSE_PACK_FUNCTION(negative, hn::Neg(a))
TENFUSE_PACK_FUNCTION(abs, hn::Abs(a))
TENFUSE_PACK_FUNCTION(sqrt, hn::Sqrt(a))
TENFUSE_PACK_FUNCTION(with_sign_of, hn::CopySignToAbs(a, b))
/// Either of the two if one is NaN.
TENFUSE_PACK_FUNCTION(larger, hn::Max(a, b))
// Both keep a NaN in `a`, as x86's instructions do with one in their second operand.
#if HWY_ARCH_X86 && HWY_TARGET != HWY_SCALAR
TENFUSE_PACK_FUNCTION(at_least, hn::Max(b, a))
TENFUSE_PACK_FUNCTION(at_most, hn::Min(b, a))
#else
TENFUSE_PACK_FUNCTION(at_least, hn::IfThenElse(hn::Lt(a, b), b, a))
TENFUSE_PACK_FUNCTION(at_most, hn::IfThenElse(hn::Gt(a, b), b, a))
#endif
/// `b` where it is NaN, else `a`.
TENFUSE_PACK_FUNCTION(unless_nan, hn::IfThenElse(hn::Eq(b, b), a, b))

template <AnyPack P, class B>
HWY_INLINE P operator+(const P& a, const B& b) {
  return add(a, b);
}
template <AnyPack P, class B>
HWY_INLINE P operator-(const P& a, const B& b) {
  return subtract(a, b);
}
template <AnyPack P, class B>
HWY_INLINE P operator*(const P& a, const B& b) {
  return multiply(a, b);
}
template <AnyPack P, class B>
HWY_INLINE P operator/(const P& a, const B& b) {
  return divide(a, b);
}

template <AnyPack P>
HWY_INLINE P splat(double value) {
  P result;
  TENFUSE_UNROLL
  for (int i = 0; i < P::kParts; ++i) result.part[i] = part_of<P>(value, i);
  return result;
}

/// `a * b + c`, rounded once on every target but the scalar one.
template <AnyPack P, class B, class C>
HWY_INLINE P fma(const P& a, const B& b, const C& c) {
  P result;
  TENFUSE_UNROLL
  for (int i = 0; i < P::kParts; ++i) {
    result.part[i] = hn::MulAdd(a.part[i], part_of<P>(b, i), part_of<P>(c, i));
  }
  return result;
}

/// `c - a * b`, rounded likewise.
template <AnyPack P>
HWY_INLINE P subtract_product(const P& c, const P& a, const P& b) {
  P result;
  TENFUSE_UNROLL
  for (int i = 0; i < P::kParts; ++i)
    result.part[i] = hn::NegMulAdd(a.part[i], b.part[i], c.part[i]);
  return result;
}

/// `a < b ? yes : no`.
template <AnyPack P, class B, class Yes, class No>
HWY_INLINE P where_less(const P& a, const B& b, const Yes& yes, const No& no) {
  P result;
  TENFUSE_UNROLL
  for (int i = 0; i < P::kParts; ++i) {
    result.part[i] =
        hn::IfThenElse(hn::Lt(a.part[i], part_of<P>(b, i)), part_of<P>(yes, i), part_of<P>(no, i));
  }
  return result;
}

/// `coefficients[0] + coefficients[1] * x + ...`.
template <AnyPack P, class T, size_t kCount>
HWY_INLINE P polynomial(const P& x, const T (&coefficients)[kCount]) {
  P sum = splat<P>(coefficients[kCount - 1]);
  TENFUSE_UNROLL
  for (size_t i = 2; i <= kCount; ++i) sum = fma(sum, x, coefficients[kCount - i]);
  return sum;
}

}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
