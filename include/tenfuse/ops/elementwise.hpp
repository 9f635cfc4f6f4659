#pragma once

// Each function here takes tensors, and runs one differentiable kernel, or takes Exprs, and builds
// a larger Expr. Operands broadcast, dtypes promote as in PyTorch, and a number may stand in for
// all operands but one. They throw BroadcastIncompatible, DeviceMismatch and DTypeMismatch.

#include <concepts>

#include "tenfuse/expr.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

TENFUSE_API Tensor unary(UnaryOp op, const Tensor& x);
TENFUSE_API Tensor binary(BinaryOp op, const Operand& a, const Operand& b);
TENFUSE_API Tensor activate(Activation activation, const Tensor& x);
/// `a = op(a, b)`, written into the memory of `a`; the compound operators call it. If a gradient
/// has to be recorded, an intermediate result is rebound to a new tensor instead, and a parameter,
/// a buffer or a leaf whose memory other tensors share throws InvalidArgument.
TENFUSE_API Tensor& binary_in_place(BinaryOp op, Tensor& a, const Operand& b);

/// `a` where `condition`, a bool, holds, and `b` elsewhere.
TENFUSE_API Tensor where(const Tensor& condition, const Operand& a, const Operand& b);
TENFUSE_API Expr where(const Expr& condition, const Expr& a, const Expr& b);
/// `x` limited to [low, high]; NaN stays NaN.
TENFUSE_API Tensor clip(const Tensor& x, const Operand& low, const Operand& high);
TENFUSE_API Expr clip(const Expr& x, const Expr& low, const Expr& high);

// These are composed of the table's ops, and are one kernel all the same.

/// The tangent of x radians.
TENFUSE_API Tensor tan(const Tensor& x);
TENFUSE_API Expr tan(const Expr& x);
/// 1 / sqrt(x).
TENFUSE_API Tensor rsqrt(const Tensor& x);
TENFUSE_API Expr rsqrt(const Expr& x);
/// Whether x is an infinity, as bool.
TENFUSE_API Tensor isinf(const Tensor& x);
TENFUSE_API Expr isinf(const Expr& x);
/// Whether the sign bit of x is set, as bool; it is for -0.
TENFUSE_API Tensor signbit(const Tensor& x);
TENFUSE_API Expr signbit(const Expr& x);
/// Zeros, since no dtype is complex.
TENFUSE_API Tensor imag(const Tensor& x);
TENFUSE_API Expr imag(const Expr& x);
/// Whether neither is 0, as bool.
TENFUSE_API Tensor logical_and(const Operand& a, const Operand& b);
TENFUSE_API Expr logical_and(const Expr& a, const Expr& b);
/// Whether at least one is not 0, as bool.
TENFUSE_API Tensor logical_or(const Operand& a, const Operand& b);
TENFUSE_API Expr logical_or(const Expr& a, const Expr& b);
/// Whether exactly one is not 0, as bool.
TENFUSE_API Tensor logical_xor(const Operand& a, const Operand& b);
TENFUSE_API Expr logical_xor(const Expr& a, const Expr& b);
/// log(1 + exp(beta * x)) / beta, and x where beta * x is above `threshold`.
TENFUSE_API Tensor softplus(const Tensor& x, const Operand& beta = 1.0,
                            const Operand& threshold = 20.0);
TENFUSE_API Expr softplus(const Expr& x, const Expr& beta = 1.0, const Expr& threshold = 20.0);
/// x where it is positive, and `negative_slope * x` elsewhere.
TENFUSE_API Tensor leaky_relu(const Tensor& x, const Operand& negative_slope = 0.01);
TENFUSE_API Expr leaky_relu(const Expr& x, const Expr& negative_slope = 0.01);
/// x where it is positive, and `alpha * (exp(x) - 1)` elsewhere.
TENFUSE_API Tensor elu(const Tensor& x, const Operand& alpha = 1.0);
TENFUSE_API Expr elu(const Expr& x, const Expr& alpha = 1.0);

template <class T>
concept Elementwise = std::same_as<T, Tensor> || std::same_as<T, Expr>;

template <class T>
concept HostNumber = Number<T> || std::same_as<T, Scalar>;

/// Two tensors, two Exprs, or one of either and a number.
template <class A, class B>
concept ElementwiseWith = (Elementwise<A> && (std::same_as<A, B> || HostNumber<B>)) ||
                          (HostNumber<A> && Elementwise<B>);

// clang-format off
/// -x.
template <Elementwise T> T negative(const T& x) { return unary(UnaryOp::Negative, x); }
/// |x|.
template <Elementwise T> T abs(const T& x) { return unary(UnaryOp::Abs, x); }
/// -1, 0 or 1; 0 for NaN.
template <Elementwise T> T sign(const T& x) { return unary(UnaryOp::Sign, x); }
/// e to the x.
template <Elementwise T> T exp(const T& x) { return unary(UnaryOp::Exp, x); }
/// The natural logarithm.
template <Elementwise T> T log(const T& x) { return unary(UnaryOp::Log, x); }
/// The square root.
template <Elementwise T> T sqrt(const T& x) { return unary(UnaryOp::Sqrt, x); }
/// The sine of x radians.
template <Elementwise T> T sin(const T& x) { return unary(UnaryOp::Sin, x); }
/// The cosine of x radians.
template <Elementwise T> T cos(const T& x) { return unary(UnaryOp::Cos, x); }
/// The hyperbolic tangent.
template <Elementwise T> T tanh(const T& x) { return unary(UnaryOp::Tanh, x); }
/// The error function.
template <Elementwise T> T erf(const T& x) { return unary(UnaryOp::Erf, x); }
/// max(x, 0); NaN stays NaN.
template <Elementwise T> T relu(const T& x) { return unary(UnaryOp::Relu, x); }
/// x * Phi(x), the exact (erf) form.
template <Elementwise T> T gelu(const T& x) { return unary(UnaryOp::Gelu, x); }
/// GELU's tanh approximation.
template <Elementwise T> T gelu_tanh(const T& x) { return unary(UnaryOp::GeluTanh, x); }
/// 1 / (1 + exp(-x)).
template <Elementwise T> T sigmoid(const T& x) { return unary(UnaryOp::Sigmoid, x); }
/// x * sigmoid(x).
template <Elementwise T> T silu(const T& x) { return unary(UnaryOp::Silu, x); }
/// exp(x) - 1, accurate near 0.
template <Elementwise T> T expm1(const T& x) { return unary(UnaryOp::Expm1, x); }
/// 2 to the power of x, exact for whole numbers.
template <Elementwise T> T exp2(const T& x) { return unary(UnaryOp::Exp2, x); }
/// log(1 + x), accurate near 0.
template <Elementwise T> T log1p(const T& x) { return unary(UnaryOp::Log1p, x); }
/// The logarithm to base 2.
template <Elementwise T> T log2(const T& x) { return unary(UnaryOp::Log2, x); }
/// The logarithm to base 10.
template <Elementwise T> T log10(const T& x) { return unary(UnaryOp::Log10, x); }
/// The inverse sine, in [-pi/2, pi/2].
template <Elementwise T> T asin(const T& x) { return unary(UnaryOp::Asin, x); }
/// The inverse cosine, in [0, pi].
template <Elementwise T> T acos(const T& x) { return unary(UnaryOp::Acos, x); }
/// The inverse tangent, in [-pi/2, pi/2].
template <Elementwise T> T atan(const T& x) { return unary(UnaryOp::Atan, x); }
/// The hyperbolic sine.
template <Elementwise T> T sinh(const T& x) { return unary(UnaryOp::Sinh, x); }
/// The hyperbolic cosine.
template <Elementwise T> T cosh(const T& x) { return unary(UnaryOp::Cosh, x); }
/// The inverse hyperbolic sine.
template <Elementwise T> T asinh(const T& x) { return unary(UnaryOp::Asinh, x); }
/// The inverse hyperbolic cosine.
template <Elementwise T> T acosh(const T& x) { return unary(UnaryOp::Acosh, x); }
/// The inverse hyperbolic tangent.
template <Elementwise T> T atanh(const T& x) { return unary(UnaryOp::Atanh, x); }
/// The largest whole number that is not above x, in the dtype of x.
template <Elementwise T> T floor(const T& x) { return unary(UnaryOp::Floor, x); }
/// The smallest whole number that is not below x, in the dtype of x.
template <Elementwise T> T ceil(const T& x) { return unary(UnaryOp::Ceil, x); }
/// The nearest whole number, in the dtype of x; a tie goes to the even one.
template <Elementwise T> T round(const T& x) { return unary(UnaryOp::Round, x); }
/// x rounded towards zero, in the dtype of x.
template <Elementwise T> T trunc(const T& x) { return unary(UnaryOp::Trunc, x); }
/// Whether x is NaN, as bool.
template <Elementwise T> T isnan(const T& x) { return unary(UnaryOp::IsNan, x); }
/// Whether x is neither infinite nor NaN, as bool.
template <Elementwise T> T isfinite(const T& x) { return unary(UnaryOp::IsFinite, x); }
/// Each bit of an integer flipped, or the negation of a bool.
template <Elementwise T> T bitwise_invert(const T& x) { return unary(UnaryOp::BitwiseInvert, x); }
/// x * x.
template <Elementwise T> T square(const T& x) { return binary(BinaryOp::Pow, x, 2); }
/// 1 / x; integers give float32.
template <Elementwise T> T reciprocal(const T& x) { return binary(BinaryOp::Divide, 1, x); }
/// Whether x is 0, as bool.
template <Elementwise T> T logical_not(const T& x) { return binary(BinaryOp::Equal, x, false); }
/// x itself.
template <Elementwise T> T positive(const T& x) { return x; }
/// x itself, since no dtype is complex.
template <Elementwise T> T real(const T& x) { return x; }
/// x itself, since no dtype is complex.
template <Elementwise T> T conj(const T& x) { return x; }

/// a + b.
template <class A, ElementwiseWith<A> B>
auto add(const A& a, const B& b) { return binary(BinaryOp::Add, a, b); }
/// a - b.
template <class A, ElementwiseWith<A> B>
auto subtract(const A& a, const B& b) { return binary(BinaryOp::Subtract, a, b); }
/// a * b.
template <class A, ElementwiseWith<A> B>
auto multiply(const A& a, const B& b) { return binary(BinaryOp::Multiply, a, b); }
/// a / b; integers give float32.
template <class A, ElementwiseWith<A> B>
auto divide(const A& a, const B& b) { return binary(BinaryOp::Divide, a, b); }
/// a to the b.
template <class A, ElementwiseWith<A> B>
auto pow(const A& a, const B& b) { return binary(BinaryOp::Pow, a, b); }
/// The larger; NaN if either is.
template <class A, ElementwiseWith<A> B>
auto maximum(const A& a, const B& b) { return binary(BinaryOp::Maximum, a, b); }
/// The smaller; NaN if either is.
template <class A, ElementwiseWith<A> B>
auto minimum(const A& a, const B& b) { return binary(BinaryOp::Minimum, a, b); }
/// a == b, as bool.
template <class A, ElementwiseWith<A> B>
auto equal(const A& a, const B& b) { return binary(BinaryOp::Equal, a, b); }
/// a != b, as bool.
template <class A, ElementwiseWith<A> B>
auto not_equal(const A& a, const B& b) { return binary(BinaryOp::NotEqual, a, b); }
/// a < b, as bool.
template <class A, ElementwiseWith<A> B>
auto less(const A& a, const B& b) { return binary(BinaryOp::Less, a, b); }
/// a <= b, as bool.
template <class A, ElementwiseWith<A> B>
auto less_equal(const A& a, const B& b) { return binary(BinaryOp::LessEqual, a, b); }
/// a > b, as bool.
template <class A, ElementwiseWith<A> B>
auto greater(const A& a, const B& b) { return binary(BinaryOp::Greater, a, b); }
/// a >= b, as bool.
template <class A, ElementwiseWith<A> B>
auto greater_equal(const A& a, const B& b) { return binary(BinaryOp::GreaterEqual, a, b); }
/// The angle of the point (x, y) = (b, a), in [-pi, pi].
template <class A, ElementwiseWith<A> B>
auto atan2(const A& a, const B& b) { return binary(BinaryOp::Atan2, a, b); }
/// sqrt(a * a + b * b), without overflow or underflow on the way.
template <class A, ElementwiseWith<A> B>
auto hypot(const A& a, const B& b) { return binary(BinaryOp::Hypot, a, b); }
/// log(exp(a) + exp(b)), without overflow on the way.
template <class A, ElementwiseWith<A> B>
auto logaddexp(const A& a, const B& b) { return binary(BinaryOp::LogAddExp, a, b); }
/// The size of a, with the sign bit of b.
template <class A, ElementwiseWith<A> B>
auto copysign(const A& a, const B& b) { return binary(BinaryOp::Copysign, a, b); }
/// The number of the result's dtype that follows a in the direction of b.
template <class A, ElementwiseWith<A> B>
auto nextafter(const A& a, const B& b) { return binary(BinaryOp::NextAfter, a, b); }
/// a / b, rounded down. An integer divided by 0 gives 0.
template <class A, ElementwiseWith<A> B>
auto floor_divide(const A& a, const B& b) { return binary(BinaryOp::FloorDivide, a, b); }
/// What `floor_divide` leaves over, with the sign of b. For integers it is 0 if b is.
template <class A, ElementwiseWith<A> B>
auto remainder(const A& a, const B& b) { return binary(BinaryOp::Remainder, a, b); }
/// a & b, for integers and bools.
template <class A, ElementwiseWith<A> B>
auto bitwise_and(const A& a, const B& b) { return binary(BinaryOp::BitwiseAnd, a, b); }
/// a | b, for integers and bools.
template <class A, ElementwiseWith<A> B>
auto bitwise_or(const A& a, const B& b) { return binary(BinaryOp::BitwiseOr, a, b); }
/// a ^ b, for integers and bools.
template <class A, ElementwiseWith<A> B>
auto bitwise_xor(const A& a, const B& b) { return binary(BinaryOp::BitwiseXor, a, b); }
/// a << b, for integers. A negative or too large b shifts every bit out.
template <class A, ElementwiseWith<A> B>
auto bitwise_left_shift(const A& a, const B& b) { return binary(BinaryOp::BitwiseLeftShift, a, b); }
/// a >> b, for integers, keeping the sign. A negative or too large b shifts every bit out.
template <class A, ElementwiseWith<A> B>
auto bitwise_right_shift(const A& a, const B& b) { return binary(BinaryOp::BitwiseRightShift, a, b); }

template <Elementwise T> T operator-(const T& x) { return negative(x); }
template <Elementwise T> T operator~(const T& x) { return bitwise_invert(x); }
template <class A, ElementwiseWith<A> B>
auto operator+(const A& a, const B& b) { return add(a, b); }
template <class A, ElementwiseWith<A> B>
auto operator-(const A& a, const B& b) { return subtract(a, b); }
template <class A, ElementwiseWith<A> B>
auto operator*(const A& a, const B& b) { return multiply(a, b); }
template <class A, ElementwiseWith<A> B>
auto operator/(const A& a, const B& b) { return divide(a, b); }
template <class A, ElementwiseWith<A> B>
auto operator==(const A& a, const B& b) { return equal(a, b); }
template <class A, ElementwiseWith<A> B>
auto operator!=(const A& a, const B& b) { return not_equal(a, b); }
template <class A, ElementwiseWith<A> B>
auto operator<(const A& a, const B& b) { return less(a, b); }
template <class A, ElementwiseWith<A> B>
auto operator<=(const A& a, const B& b) { return less_equal(a, b); }
template <class A, ElementwiseWith<A> B>
auto operator>(const A& a, const B& b) { return greater(a, b); }
template <class A, ElementwiseWith<A> B>
auto operator>=(const A& a, const B& b) { return greater_equal(a, b); }
template <class A, ElementwiseWith<A> B>
auto operator%(const A& a, const B& b) { return remainder(a, b); }
template <class A, ElementwiseWith<A> B>
auto operator&(const A& a, const B& b) { return bitwise_and(a, b); }
template <class A, ElementwiseWith<A> B>
auto operator|(const A& a, const B& b) { return bitwise_or(a, b); }
template <class A, ElementwiseWith<A> B>
auto operator^(const A& a, const B& b) { return bitwise_xor(a, b); }
template <class A, ElementwiseWith<A> B>
auto operator<<(const A& a, const B& b) { return bitwise_left_shift(a, b); }
template <class A, ElementwiseWith<A> B>
auto operator>>(const A& a, const B& b) { return bitwise_right_shift(a, b); }
// clang-format on

inline Tensor& operator+=(Tensor& a, const Operand& b) {
  return binary_in_place(BinaryOp::Add, a, b);
}
inline Tensor& operator-=(Tensor& a, const Operand& b) {
  return binary_in_place(BinaryOp::Subtract, a, b);
}
inline Tensor& operator*=(Tensor& a, const Operand& b) {
  return binary_in_place(BinaryOp::Multiply, a, b);
}
inline Tensor& operator/=(Tensor& a, const Operand& b) {
  return binary_in_place(BinaryOp::Divide, a, b);
}
inline Tensor& operator%=(Tensor& a, const Operand& b) {
  return binary_in_place(BinaryOp::Remainder, a, b);
}
inline Tensor& operator&=(Tensor& a, const Operand& b) {
  return binary_in_place(BinaryOp::BitwiseAnd, a, b);
}
inline Tensor& operator|=(Tensor& a, const Operand& b) {
  return binary_in_place(BinaryOp::BitwiseOr, a, b);
}
inline Tensor& operator^=(Tensor& a, const Operand& b) {
  return binary_in_place(BinaryOp::BitwiseXor, a, b);
}
inline Tensor& operator<<=(Tensor& a, const Operand& b) {
  return binary_in_place(BinaryOp::BitwiseLeftShift, a, b);
}
inline Tensor& operator>>=(Tensor& a, const Operand& b) {
  return binary_in_place(BinaryOp::BitwiseRightShift, a, b);
}

}  // namespace tenfuse
