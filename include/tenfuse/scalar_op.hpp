#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "tenfuse/export.hpp"

namespace tenfuse {

/// The `...Slope` ops are the derivatives of their activations, as single ops because they share
/// most of their work. A backend gets integers only for Negative, Abs, Sign, Relu and
/// BitwiseInvert, and never floats for the last. It gives IsNan and IsFinite as a float 0 or 1.
enum class UnaryOp : uint8_t {
  Negative,
  Abs,
  Sign,
  Relu,
  Exp,
  Log,
  Sqrt,
  Sin,
  Cos,
  Tanh,
  Erf,
  Gelu,
  GeluTanh,
  Sigmoid,
  Silu,
  GeluSlope,
  GeluTanhSlope,
  SiluSlope,
  Expm1,
  Exp2,
  Log1p,
  Log2,
  Log10,
  Asin,
  Acos,
  Atan,
  Sinh,
  Cosh,
  Asinh,
  Acosh,
  Atanh,
  Floor,
  Ceil,
  Round,
  Trunc,
  IsNan,
  IsFinite,
  BitwiseInvert,
};

/// A backend gets only floats for Divide and for Atan2 to NextAfter, and only integers for the
/// bitwise ops. Integer results are exact and wrap. A negative integer power is truncated towards
/// zero, and an integer quotient or remainder by 0 is 0.
enum class BinaryOp : uint8_t {
  Add,
  Subtract,
  Multiply,
  Divide,
  Pow,
  Maximum,
  Minimum,
  Equal,
  NotEqual,
  Less,
  LessEqual,
  Greater,
  GreaterEqual,
  Atan2,
  Hypot,
  LogAddExp,
  Copysign,
  NextAfter,
  FloorDivide,
  Remainder,
  BitwiseAnd,
  BitwiseOr,
  BitwiseXor,
  BitwiseLeftShift,
  BitwiseRightShift,
};

/// A backend gets only floats for LogSumExp.
enum class ReduceOp : uint8_t { Sum, Max, Min, Prod, LogSumExp };

/// What a GEMM's built-in epilogue applies. `Gelu` is the erf form.
enum class Activation : uint8_t { None, Relu, Gelu, GeluTanh, Silu, Sigmoid, Tanh };

/// Every value of UnaryOp, BinaryOp, ReduceOp or Activation: `all<UnaryOp>()`.
template <class Op>
std::span<const Op> all();
template <>
TENFUSE_API std::span<const UnaryOp> all<UnaryOp>();
template <>
TENFUSE_API std::span<const BinaryOp> all<BinaryOp>();
template <>
TENFUSE_API std::span<const ReduceOp> all<ReduceOp>();
template <>
TENFUSE_API std::span<const Activation> all<Activation>();

/// The public function's name, such as "gelu_tanh". The text is null-terminated.
TENFUSE_API std::string_view name(UnaryOp op);
TENFUSE_API std::string_view name(BinaryOp op);
TENFUSE_API std::string_view name(ReduceOp op);
TENFUSE_API std::string_view name(Activation activation);
/// The inverse of `name`. Throws InvalidArgument.
TENFUSE_API Activation parse_activation(std::string_view text);

/// The op's definition, in float64. A comparison or a test gives 0 or 1, and a bitwise op takes its
/// arguments as int64.
TENFUSE_API double eval(UnaryOp op, double x);
TENFUSE_API double eval(BinaryOp op, double a, double b);
TENFUSE_API double identity(ReduceOp op);
TENFUSE_API double combine(ReduceOp op, double a, double b);

constexpr bool is_comparison(BinaryOp op) {
  return op >= BinaryOp::Equal && op <= BinaryOp::GreaterEqual;
}

}  // namespace tenfuse
