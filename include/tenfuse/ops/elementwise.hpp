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
/// has to be recorded, `a` is rebound to a new tensor instead, and other handles keep the old
/// value; a leaf that requires a gradient throws InvalidArgument then.
TENFUSE_API Tensor& binary_in_place(BinaryOp op, Tensor& a, const Operand& b);

/// `a` where `condition`, a bool, holds, and `b` elsewhere.
TENFUSE_API Tensor where(const Tensor& condition, const Operand& a, const Operand& b);
TENFUSE_API Expr where(const Expr& condition, const Expr& a, const Expr& b);
/// `x` limited to [low, high]; NaN stays NaN.
TENFUSE_API Tensor clip(const Tensor& x, const Operand& low, const Operand& high);
TENFUSE_API Expr clip(const Expr& x, const Expr& low, const Expr& high);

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

template <Elementwise T> T operator-(const T& x) { return negative(x); }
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

}  // namespace tenfuse
