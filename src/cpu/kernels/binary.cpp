// Each BinaryOp, spelled once, and the other instructions that take several arguments.

#include <cmath>

#include "cpu/kernels/kernels.hpp"
#include "cpu/kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/binary.cpp"
#include "hwy/foreach_target.h"

#include "cpu/kernels/discrete-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {
namespace {

/// Walks along a row of an argument, or stays on its one chunk.
template <class T>
class Cursor {
 public:
  HWY_INLINE Cursor(const Matrix& matrix, int64_t row)
      : position_(matrix.row<T>(row)), step_(matrix.column_step == 0 ? 0 : kChunk) {}

  HWY_INLINE const T* next_chunk() {
    const T* chunk = position_;
    position_ += step_;
    return chunk;
  }

 private:
  const T* position_;
  int64_t step_;
};

/// `Op::chunk(result, a, b, c)` computes `kChunk` elements. An op of two arguments ignores `c`.
template <class Op, class Out, class First, class Rest = First>
HWY_FLATTEN void for_each_chunk(const Matrix& result, const Arguments& arguments, Extent extent) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    Cursor<First> a(*arguments[0], row);
    Cursor<Rest> b(*arguments[1], row);
    Cursor<Rest> c(*arguments[arguments[2] != nullptr ? 2 : 1], row);
    Out* target = result.row<Out>(row);
    for (int64_t column = 0; column < extent.columns; column += kChunk) {
      Op::chunk(target + column, a.next_chunk(), b.next_chunk(), c.next_chunk());
    }
  }
}

template <class T>
using Chunk = Pack<T, kChunk / kLanes<T>>;

template <class T, class Formula>
struct Arithmetic {
  static void chunk(T* target, const T* a, const T* b, const T* /*c*/) {
    store(Formula{}(load<Chunk<T>>(a), load<Chunk<T>>(b)), target);
  }
};

/// For a long formula, which is not worth unrolling.
template <class T, class Formula>
struct Stepwise {
  static void chunk(T* target, const T* a, const T* b, const T* /*c*/) {
#pragma GCC unroll 1
    for (int64_t i = 0; i < kChunk; i += kLanes<T>) {
      store(Formula{}(load<Pack<T, 1>>(a + i), load<Pack<T, 1>>(b + i)), target + i);
    }
  }
};

template <class T, class Formula>
struct Comparison {
  static void chunk(int32_t* target, const T* a, const T* b, const T* /*c*/) {
    const hn::RebindToSigned<Tag<T>> wide;
    const hn::Rebind<int32_t, Tag<T>> narrow;
    TENFUSE_UNROLL
    for (int64_t i = 0; i < kChunk; i += kLanes<T>) {
      const auto holds = Formula{}(hn::LoadU(Tag<T>(), a + i), hn::LoadU(Tag<T>(), b + i));
      const auto ones = hn::IfThenElseZero(hn::RebindMask(wide, holds), hn::Set(wide, 1));
      if constexpr (sizeof(T) == 8) {
        const hn::RebindToUnsigned<decltype(narrow)> low;
        const auto halves = hn::TruncateTo(low, hn::BitCast(hn::RebindToUnsigned<Tag<T>>(), ones));
        hn::StoreU(hn::BitCast(narrow, halves), narrow, target + i);
      } else {
        hn::StoreU(ones, narrow, target + i);
      }
    }
  }
};

template <class T>
struct Selection {
  static void chunk(T* target, const int32_t* condition, const T* yes, const T* no) {
    const hn::RebindToSigned<Tag<T>> wide;
    TENFUSE_UNROLL
    for (int64_t i = 0; i < kChunk; i += kLanes<T>) {
      const auto flags = hn::LoadU(hn::Rebind<int32_t, Tag<T>>(), condition + i);
      hn::Vec<decltype(wide)> widened;
      if constexpr (sizeof(T) == 8) {
        widened = hn::PromoteTo(wide, flags);
      } else {
        widened = flags;
      }
      const auto is_false = hn::RebindMask(Tag<T>(), hn::Eq(widened, hn::Zero(wide)));
      hn::StoreU(
          hn::IfThenElse(is_false, hn::LoadU(Tag<T>(), no + i), hn::LoadU(Tag<T>(), yes + i)),
          Tag<T>(), target + i);
    }
  }
};

template <class T>
T integer_power(T base, T exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  using Unsigned = std::make_unsigned_t<T>;
  Unsigned power = 1;
  Unsigned square = base;
  for (Unsigned bits = exponent; bits != 0; bits >>= 1, square *= square) {
    if ((bits & 1) != 0) power *= square;
  }
  return static_cast<T>(power);
}

template <class T>
struct Power {
  static void chunk(T* target, const T* base, const T* exponent, const T* /*c*/) {
    for (int64_t i = 0; i < kChunk; ++i) {
      if constexpr (std::is_integral_v<T>) {
        target[i] = integer_power(base[i], exponent[i]);
      } else {
        target[i] = std::pow(base[i], exponent[i]);
      }
    }
  }
};

/// exp(y log x) in float64 is exact enough for float32. The C library knows the special cases.
struct SinglePower {
  static void chunk(float* target, const float* base, const float* exponent, const float* /*c*/) {
    double x[kChunk], y[kChunk], power[kChunk];
    for (int64_t i = 0; i < kChunk; ++i) x[i] = base[i];
    for (int64_t i = 0; i < kChunk; ++i) y[i] = exponent[i];
    using P = Pack<double, HWY_MIN(4, kChunk / kLanes<double>)>;
    for (int64_t i = 0; i < kChunk; i += P::kSize) {
      store(exp(load<P>(y + i) * positive_log(load<P>(x + i))), power + i);
    }
    for (int64_t i = 0; i < kChunk; ++i) {
      const bool ordinary = x[i] > 0 && std::isfinite(x[i] + y[i]);
      target[i] = static_cast<float>(ordinary ? power[i] : std::pow(x[i], y[i]));
    }
  }
};

/// `random_bits`, written so that the compiler runs a chunk's lanes together.
template <class T>
struct Uniform {
  static void chunk(T* target, const uint64_t* key, const uint64_t* counter, const uint64_t*) {
    constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
    T values[kChunk];
    for (int64_t i = 0; i < kChunk; ++i) {
      const auto low = static_cast<uint32_t>(key[i]), high = static_cast<uint32_t>(key[i] >> 32);
      const uint32_t keys[] = {low, high, low ^ high ^ 0x1BD11BDA};
      uint32_t x = static_cast<uint32_t>(counter[i]) + low;
      uint32_t y = static_cast<uint32_t>(counter[i] >> 32) + high;
      TENFUSE_UNROLL
      for (uint32_t round = 0; round < 20; ++round) {
        x += y;
        y = (y << kRotations[round % 8] | y >> (32 - kRotations[round % 8])) ^ x;
        if (round % 4 != 3) continue;
        x += keys[(round / 4 + 1) % 3];
        y += keys[(round / 4 + 2) % 3] + round / 4 + 1;
      }
      if constexpr (std::is_integral_v<T>) {
        values[i] = T{x} << 32 | y;
      } else {
        values[i] = static_cast<T>(static_cast<int32_t>(x >> 8)) * T{0x1p-24};
      }
      if constexpr (std::is_same_v<T, double>) {
        values[i] += static_cast<int32_t>((x & 0xFF) << 21 | y >> 11) * 0x1p-53;
      }
    }
    std::memcpy(target, values, sizeof(values));
  }
};

template <class T, class Formula>
ElementwiseKernel arithmetic(Formula /*formula*/) {
  return &for_each_chunk<Arithmetic<T, Formula>, T, T>;
}

template <class T, class Formula>
ElementwiseKernel stepwise(Formula /*formula*/) {
  return &for_each_chunk<Stepwise<T, Formula>, T, T>;
}

template <class T, class Formula>
ElementwiseKernel comparison(Formula /*formula*/) {
  return &for_each_chunk<Comparison<T, Formula>, int32_t, T>;
}

#define TENFUSE_SPELL(formula) [](auto a, auto b) HWY_ATTR { return formula; }

template <std::floating_point T>
ElementwiseKernel kernel_by_kind(BinaryOp op) {
  if (op == BinaryOp::Divide) return arithmetic<T>(TENFUSE_SPELL(a / b));
  if (op == BinaryOp::Atan2) return stepwise<T>(TENFUSE_SPELL(atan2(a, b)));
  if (op == BinaryOp::Hypot) return stepwise<T>(TENFUSE_SPELL(hypot(a, b)));
  if (op == BinaryOp::LogAddExp) return stepwise<T>(TENFUSE_SPELL(logaddexp(a, b)));
  if (op == BinaryOp::Copysign) return stepwise<T>(TENFUSE_SPELL(copysign(a, b)));
  if (op == BinaryOp::FloorDivide) return stepwise<T>(TENFUSE_SPELL(floored<false>(a, b)));
  if (op == BinaryOp::Remainder) return stepwise<T>(TENFUSE_SPELL(floored<true>(a, b)));
  return nullptr;
}

template <std::integral T>
ElementwiseKernel kernel_by_kind(BinaryOp op) {
  if (op == BinaryOp::FloorDivide) return &for_each_chunk<IntegerDivision<false, T>, T, T>;
  if (op == BinaryOp::Remainder) return &for_each_chunk<IntegerDivision<true, T>, T, T>;
  if (op == BinaryOp::BitwiseAnd) return stepwise<T>(TENFUSE_SPELL(bitwise_and(a, b)));
  if (op == BinaryOp::BitwiseOr) return stepwise<T>(TENFUSE_SPELL(bitwise_or(a, b)));
  if (op == BinaryOp::BitwiseXor) return stepwise<T>(TENFUSE_SPELL(bitwise_xor(a, b)));
  if (op == BinaryOp::BitwiseLeftShift) return stepwise<T>(TENFUSE_SPELL(shift<true>(a, b)));
  if (op == BinaryOp::BitwiseRightShift) return stepwise<T>(TENFUSE_SPELL(shift<false>(a, b)));
  return nullptr;
}

template <class T>
ElementwiseKernel kernel_for(BinaryOp op) {
  switch (op) {
    case BinaryOp::Add:
      return arithmetic<T>(TENFUSE_SPELL(a + b));
    case BinaryOp::Subtract:
      return arithmetic<T>(TENFUSE_SPELL(a - b));
    case BinaryOp::Multiply:
      return arithmetic<T>(TENFUSE_SPELL(a * b));
    case BinaryOp::Pow:
      return &for_each_chunk<std::conditional_t<std::is_same_v<T, float>, SinglePower, Power<T>>, T,
                             T>;
    case BinaryOp::Maximum:
      return arithmetic<T>(TENFUSE_SPELL(unless_nan(at_least(a, b), b)));
    case BinaryOp::Minimum:
      return arithmetic<T>(TENFUSE_SPELL(unless_nan(at_most(a, b), b)));
    case BinaryOp::Equal:
      return comparison<T>(TENFUSE_SPELL(hn::Eq(a, b)));
    case BinaryOp::NotEqual:
      return comparison<T>(TENFUSE_SPELL(hn::Not(hn::Eq(a, b))));
    case BinaryOp::Less:
      return comparison<T>(TENFUSE_SPELL(hn::Lt(a, b)));
    case BinaryOp::LessEqual:
      return comparison<T>(TENFUSE_SPELL(hn::Le(a, b)));
    case BinaryOp::Greater:
      return comparison<T>(TENFUSE_SPELL(hn::Gt(a, b)));
    case BinaryOp::GreaterEqual:
      return comparison<T>(TENFUSE_SPELL(hn::Ge(a, b)));
    case BinaryOp::Divide:
    case BinaryOp::Atan2:
    case BinaryOp::Hypot:
    case BinaryOp::LogAddExp:
    case BinaryOp::Copysign:
    case BinaryOp::NextAfter:
    case BinaryOp::FloorDivide:
    case BinaryOp::Remainder:
    case BinaryOp::BitwiseAnd:
    case BinaryOp::BitwiseOr:
    case BinaryOp::BitwiseXor:
    case BinaryOp::BitwiseLeftShift:
    case BinaryOp::BitwiseRightShift:
      break;
  }
  return kernel_by_kind<T>(op);
}

ElementwiseKernel find_binary(BinaryOp op, DType type) {
  if (type == DType::Float32) return kernel_for<float>(op);
  if (type == DType::Float64) return kernel_for<double>(op);
  return type == DType::Int32 ? kernel_for<int32_t>(op) : kernel_for<int64_t>(op);
}

template <class Inner, class Outer>
struct FusedPair {
  static void chunk(float* target, const float* a, const float* b, const float* c) {
    using P = Chunk<float>;
    store(Outer{}(Inner{}(load<P>(a), load<P>(b)), load<P>(c)), target);
  }
};

template <class Inner, class Outer>
ElementwiseKernel fused_pair(Inner /*inner*/, Outer /*outer*/) {
  return &for_each_chunk<FusedPair<Inner, Outer>, float, float>;
}

template <class Inner>
ElementwiseKernel pair_after(Inner inner, BinaryOp outer, bool is_second) {
  if (outer == BinaryOp::Add) return fused_pair(inner, TENFUSE_SPELL(a + b));
  if (outer == BinaryOp::Multiply) return fused_pair(inner, TENFUSE_SPELL(a * b));
  if (outer != BinaryOp::Subtract) return nullptr;
  if (is_second) return fused_pair(inner, TENFUSE_SPELL(b - a));
  return fused_pair(inner, TENFUSE_SPELL(a - b));
}

ElementwiseKernel find_fused_pair(BinaryOp inner, BinaryOp outer, bool is_second) {
  if (inner == BinaryOp::Add) return pair_after(TENFUSE_SPELL(a + b), outer, is_second);
  if (inner == BinaryOp::Subtract) return pair_after(TENFUSE_SPELL(a - b), outer, is_second);
  if (inner == BinaryOp::Multiply) return pair_after(TENFUSE_SPELL(a * b), outer, is_second);
  return nullptr;
}

template <DType kDType, class Bits, class T = float>
constexpr ElementwiseKernel kNextAfter = &for_each_chunk<NextAfter<kDType, Bits, T>, T, T>;

ElementwiseKernel find_next_after(DType dtype) {
  using enum DType;
  if (dtype == Float64) return kNextAfter<Float64, uint64_t, double>;
  if (dtype == Float32) return kNextAfter<Float32, uint32_t>;
  if (dtype == Float16) return kNextAfter<Float16, uint16_t>;
  if (dtype == BFloat16) return kNextAfter<BFloat16, uint16_t>;
  return dtype == Float8E5M2 ? kNextAfter<Float8E5M2, uint8_t> : kNextAfter<Float8E4M3FN, uint8_t>;
}

ElementwiseKernel find_select(DType type) {
  if (itemsize(type) == 4) return &for_each_chunk<Selection<int32_t>, int32_t, int32_t>;
  return &for_each_chunk<Selection<int64_t>, int64_t, int32_t, int64_t>;
}

ElementwiseKernel find_random(DType type) {
  if (type == DType::Float32) return &for_each_chunk<Uniform<float>, float, uint64_t>;
  if (type == DType::Int64) return &for_each_chunk<Uniform<uint64_t>, uint64_t, uint64_t>;
  return &for_each_chunk<Uniform<double>, double, uint64_t>;
}

}  // namespace
}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenfuse::cpu {

ElementwiseKernel binary_kernel(BinaryOp op, DType type) {
  return TENFUSE_DISPATCH(find_binary)(op, type);
}

ElementwiseKernel fused_pair_kernel(BinaryOp inner, BinaryOp outer, bool is_second) {
  return TENFUSE_DISPATCH(find_fused_pair)(inner, outer, is_second);
}

ElementwiseKernel next_after_kernel(DType dtype) {
  return TENFUSE_DISPATCH(find_next_after)(dtype);
}

ElementwiseKernel select_kernel(DType type) { return TENFUSE_DISPATCH(find_select)(type); }

ElementwiseKernel random_kernel(DType type) { return TENFUSE_DISPATCH(find_random)(type); }

}  // namespace tenfuse::cpu
#endif
