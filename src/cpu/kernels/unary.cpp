// Each UnaryOp, spelled once.

#include <cmath>

#include "cpu/kernels/kernels.hpp"
#include "cpu/kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/unary.cpp"
#include "hwy/foreach_target.h"

#include "cpu/kernels/elementary-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {
namespace {

template <class P, class Formula, class T>
HWY_INLINE int64_t apply_while_whole(const T* source, T* target, int64_t column, int64_t columns) {
  for (; column + P::kSize <= columns; column += P::kSize) {
    store(Formula{}(load<P>(source + column)), target + column);
  }
  return column;
}

template <class P, class Formula, class T = typename P::Lane>
HWY_FLATTEN void apply(const Matrix& result, const Arguments& arguments, Extent extent) {
  const Matrix& source = *arguments[0];
  if (source.row_step == result.row_step &&
      result.row_step == extent.columns * int64_t{sizeof(T)}) {
    extent = {1, extent.rows * extent.columns};
  }
  for (int64_t row = 0; row < extent.rows; ++row) {
    const T* from = source.row<T>(row);
    T* to = result.row<T>(row);
    const int64_t done = apply_while_whole<P, Formula>(from, to, 0, extent.columns);
    if constexpr (kChunk % P::kSize != 0) {
      apply_while_whole<Pack<T, kChunk / kLanes<T>>, Formula>(from, to, done, extent.columns);
    }
  }
}

template <class P, class Formula>
ElementwiseKernel kernel_of(Formula /*formula*/) {
  return &apply<P, Formula>;
}

#define TENFUSE_SPELL(formula) kernel_of<WidePack<T>>([](auto x) HWY_ATTR { return formula; })
/// One vector at a time: a fifth of the code, for the ops that models seldom use.
#define TENFUSE_SPELL_SMALL(formula) kernel_of<Pack<T, 1>>([](auto x) HWY_ATTR { return formula; })

/// The C library takes the large angles, lane by lane.
template <bool kCosine, class T>
void sine(const Matrix& result, const Arguments& arguments, Extent extent) {
  constexpr T kLimit = kLargestAngle;
  using P = Pack<T, 1>;
  for (int64_t row = 0; row < extent.rows; ++row) {
    for (int64_t column = 0; column < extent.columns; column += P::kSize) {
      const P x = load<P>(arguments[0]->row<T>(row) + column);
      T* target = result.row<T>(row) + column;
      const P bounded = where_less(abs(x), kLimit, x, 0);
      store(sine_after < kCosine ? 1 : 0 > (bounded), target);
      if (hn::AllTrue(Tag<T>(), hn::Eq(bounded.part[0], x.part[0]))) continue;
      T angles[P::kSize];
      store(x, angles);
      for (int64_t lane = 0; lane < P::kSize; ++lane) {
        if (std::abs(angles[lane]) < kLimit) continue;
        target[lane] = kCosine ? std::cos(angles[lane]) : std::sin(angles[lane]);
      }
    }
  }
}

template <class T>
ElementwiseKernel exact_kernel(UnaryOp op) {
  if (op == UnaryOp::Negative) return TENFUSE_SPELL(negative(x));
  if (op == UnaryOp::Abs) return TENFUSE_SPELL(abs(x));
  if (op == UnaryOp::Relu) return TENFUSE_SPELL(relu(x));
  if (op == UnaryOp::BitwiseInvert) return TENFUSE_SPELL_SMALL(bitwise_invert(x));
  return TENFUSE_SPELL(where_less(x, 0, -1, where_less(splat<decltype(x)>(0), x, 1, 0)));
}

template <class T>
ElementwiseKernel float_kernel(UnaryOp op) {
  switch (op) {
    case UnaryOp::Exp:
      return TENFUSE_SPELL(exp(x));
    case UnaryOp::Log:
      return TENFUSE_SPELL(log(x));
    case UnaryOp::Sqrt:
      return TENFUSE_SPELL(sqrt(x));
    case UnaryOp::Sin:
      return &sine<false, T>;
    case UnaryOp::Cos:
      return &sine<true, T>;
    case UnaryOp::Tanh:
      return TENFUSE_SPELL(tanh(x));
    case UnaryOp::Erf:
      return TENFUSE_SPELL(erf(x));
    case UnaryOp::Gelu:
      return TENFUSE_SPELL(gelu(x));
    case UnaryOp::GeluTanh:
      return TENFUSE_SPELL(gelu_tanh(x));
    case UnaryOp::Sigmoid:
      return TENFUSE_SPELL(sigmoid(x));
    case UnaryOp::Silu:
      return TENFUSE_SPELL(silu(x));
    case UnaryOp::GeluSlope:
      return TENFUSE_SPELL(gelu_slope(x));
    case UnaryOp::GeluTanhSlope:
      return TENFUSE_SPELL(gelu_tanh_slope(x));
    case UnaryOp::SiluSlope:
      return TENFUSE_SPELL(gate_slope(x, x));
    case UnaryOp::Expm1:
      return TENFUSE_SPELL_SMALL(expm1(x));
    case UnaryOp::Exp2:
      return TENFUSE_SPELL_SMALL(exp2(x));
    case UnaryOp::Log1p:
      return TENFUSE_SPELL_SMALL(log1p(x));
    case UnaryOp::Log2:
      return TENFUSE_SPELL_SMALL(log2(x));
    case UnaryOp::Log10:
      return TENFUSE_SPELL_SMALL(log10(x));
    case UnaryOp::Asin:
      return TENFUSE_SPELL_SMALL(asin(x));
    case UnaryOp::Acos:
      return TENFUSE_SPELL_SMALL(acos(x));
    case UnaryOp::Atan:
      return TENFUSE_SPELL_SMALL(atan(x));
    case UnaryOp::Sinh:
      return TENFUSE_SPELL_SMALL(sinh(x));
    case UnaryOp::Cosh:
      return TENFUSE_SPELL_SMALL(cosh(x));
    case UnaryOp::Asinh:
      return TENFUSE_SPELL_SMALL(asinh(x));
    case UnaryOp::Acosh:
      return TENFUSE_SPELL_SMALL(acosh(x));
    case UnaryOp::Atanh:
      return TENFUSE_SPELL_SMALL(atanh(x));
    case UnaryOp::Floor:
      return TENFUSE_SPELL_SMALL(floor(x));
    case UnaryOp::Ceil:
      return TENFUSE_SPELL_SMALL(ceil(x));
    case UnaryOp::Round:
      return TENFUSE_SPELL_SMALL(round(x));
    case UnaryOp::Trunc:
      return TENFUSE_SPELL_SMALL(trunc(x));
    case UnaryOp::IsNan:
      return TENFUSE_SPELL_SMALL(is_nan(x));
    case UnaryOp::IsFinite:
      return TENFUSE_SPELL_SMALL(is_finite(x));
    case UnaryOp::BitwiseInvert:
    case UnaryOp::Negative:
    case UnaryOp::Abs:
    case UnaryOp::Sign:
    case UnaryOp::Relu:
      break;
  }
  return exact_kernel<T>(op);
}

ElementwiseKernel find_kernel(UnaryOp op, DType type) {
  if (type == DType::Float32) return float_kernel<float>(op);
  if (type == DType::Float64) return float_kernel<double>(op);
  return type == DType::Int32 ? exact_kernel<int32_t>(op) : exact_kernel<int64_t>(op);
}

}  // namespace
}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenfuse::cpu {

ElementwiseKernel unary_kernel(UnaryOp op, DType type) {
  return TENFUSE_DISPATCH(find_kernel)(op, type);
}

}  // namespace tenfuse::cpu
#endif
