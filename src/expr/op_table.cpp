#include "expr/op_table.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numbers>
#include <optional>

#include "core/names.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse {
namespace {

using E = const Expr&;
using Pair = std::array<Expr, 2>;

constexpr double kInverseSqrt2Pi = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
// gelu_tanh(x) = x * sigmoid(kLinear * x + kCubic * x^3), a form that does not cancel for x < 0.
constexpr double kLinear = 4 * kInverseSqrt2Pi;
constexpr double kCubic = 0.044715 * kLinear;

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double normal_cdf(double x) { return 0.5 * std::erfc(-x / std::numbers::sqrt2); }
double larger(double a, double b) { return a > b || std::isnan(a) ? a : b; }
double smaller(double a, double b) { return a < b || std::isnan(a) ? a : b; }

template <class T>
T cubic(const T& x) {
  return x * (kLinear + kCubic * x * x);
}

template <class T>
T cubic_slope(const T& x) {
  return kLinear + 3 * kCubic * x * x;
}

/// The slope of `x * sigmoid(u)`.
double gated_slope(double x, double u, double u_slope) {
  return logistic(u) * (1 + x * logistic(-u) * u_slope);
}

/// The second derivative of `x * sigmoid(u)`.
Expr gated_curvature(E x, E u, E u_slope, E u_curvature) {
  const Expr open = sigmoid(u);
  const Expr shut = sigmoid(-u);
  return open * shut * (2 * u_slope + x * ((shut - open) * u_slope * u_slope + u_curvature));
}

/// The gradient of `maximum` or `minimum` for one argument. A tie is shared evenly.
Expr unless_beaten(E g, E tie, E beaten) { return where(beaten, 0, where(tie, 0.5 * g, g)); }

Expr flat(E /*g*/, E /*x*/, E /*y*/) { return 0.0; }

/// 1 - x * x, in a form that does not cancel near 1.
Expr one_less_square(E x) { return (1 - x) * (1 + x); }

double log_add_exp(double a, double b) {
  return larger(a, b) + std::log1p(std::exp(a == b ? 0 : -std::fabs(a - b)));
}

double floored_remainder(double a, double b) {
  const double rest = std::fmod(a, b);
  if (rest == 0) return std::copysign(0.0, b);
  return (rest < 0) == (b < 0) ? rest : rest + b;
}

/// Not `floor(a / b)`, whose quotient may be rounded up to a whole number, as 1 / 0.1 is.
double floored_quotient(double a, double b) {
  const double quotient = a / b;
  if (!std::isfinite(quotient) || std::isinf(b)) return quotient;
  const double whole = std::floor(quotient);
  const double rest = std::fma(-whole, b, a);
  return rest != 0 && (rest < 0) != (b < 0) ? whole - 1 : whole;
}

using ShiftLeft = decltype([](int64_t a, uint64_t count) { return count < 64 ? a << count : 0; });
using ShiftRight = decltype([](int64_t a, uint64_t count) {
  return a >> std::min<uint64_t>(count, 63);
});

template <class Op>
double on_bits(double a, double b) {
  return static_cast<double>(Op{}(Scalar(a).to_int64(), Scalar(b).to_int64()));
}

// clang-format off
constexpr UnaryRow kUnaryRows[] = {
  {UnaryOp::Negative, "negative", 1, [](double x) { return -x; },
   [](E g, E, E) { return -g; }, Domain::Numbers},
  {UnaryOp::Abs, "abs", 1, [](double x) { return std::fabs(x); },
   [](E g, E x, E) { return g * sign(x); }, Domain::Any},
  {UnaryOp::Sign, "sign", 5, [](double x) { return x > 0 ? 1.0 : x < 0 ? -1.0 : 0.0; },
   flat, Domain::Any},
  {UnaryOp::Relu, "relu", 1, [](double x) { return larger(x, 0); },
   [](E g, E, E y) { return where(y <= 0, 0, g); }, Domain::Any},
  {UnaryOp::Exp, "exp", 5, [](double x) { return std::exp(x); },
   [](E g, E, E y) { return g * y; }},
  {UnaryOp::Log, "log", 25, [](double x) { return std::log(x); },
   [](E g, E x, E) { return g / x; }},
  {UnaryOp::Sqrt, "sqrt", 5, [](double x) { return std::sqrt(x); },
   [](E g, E, E y) { return g / (2 * y); }},
  {UnaryOp::Sin, "sin", 100, [](double x) { return std::sin(x); },
   [](E g, E x, E) { return g * cos(x); }},
  {UnaryOp::Cos, "cos", 100, [](double x) { return std::cos(x); },
   [](E g, E x, E) { return -g * sin(x); }},
  {UnaryOp::Tanh, "tanh", {36, 12}, [](double x) { return std::tanh(x); },
   [](E g, E, E y) { return g * (1 - y * y); }},
  {UnaryOp::Erf, "erf", 25, [](double x) { return std::erf(x); },
   [](E g, E x, E) { return g * (2 * std::numbers::inv_sqrtpi) * exp(-(x * x)); }},
  {UnaryOp::Gelu, "gelu", {36, 12}, [](double x) { return x * normal_cdf(x); },
   [](E g, E x, E) { return g * unary(UnaryOp::GeluSlope, x); }},
  {UnaryOp::GeluTanh, "gelu_tanh", {36, 12}, [](double x) { return x * logistic(cubic(x)); },
   [](E g, E x, E) { return g * unary(UnaryOp::GeluTanhSlope, x); }},
  {UnaryOp::Sigmoid, "sigmoid", {36, 12}, logistic,
   [](E g, E, E y) { return g * (1 - y) * y; }},
  {UnaryOp::Silu, "silu", {36, 12}, [](double x) { return x * logistic(x); },
   [](E g, E x, E) { return g * unary(UnaryOp::SiluSlope, x); }},
  {UnaryOp::GeluSlope, "gelu_slope", {50, 17},
   [](double x) { return normal_cdf(x) + x * kInverseSqrt2Pi * std::exp(-0.5 * x * x); },
   [](E g, E x, E) { return g * kInverseSqrt2Pi * exp(-0.5 * (x * x)) * (2 - x * x); }},
  {UnaryOp::GeluTanhSlope, "gelu_tanh_slope", {50, 17},
   [](double x) { return gated_slope(x, cubic(x), cubic_slope(x)); },
   [](E g, E x, E) { return g * gated_curvature(x, cubic(x), cubic_slope(x), 6 * kCubic * x); }},
  {UnaryOp::SiluSlope, "silu_slope", {50, 17}, [](double x) { return gated_slope(x, x, 1); },
   [](E g, E x, E) { return g * gated_curvature(x, x, 1, 0); }},
  {UnaryOp::Expm1, "expm1", 25, [](double x) { return std::expm1(x); },
   [](E g, E x, E) { return g * exp(x); }},
  {UnaryOp::Exp2, "exp2", 5, [](double x) { return std::exp2(x); },
   [](E g, E, E y) { return g * y * std::numbers::ln2; }},
  {UnaryOp::Log1p, "log1p", 25, [](double x) { return std::log1p(x); },
   [](E g, E x, E) { return g / (1 + x); }},
  {UnaryOp::Log2, "log2", 25, [](double x) { return std::log2(x); },
   [](E g, E x, E) { return g * std::numbers::log2e / x; }},
  {UnaryOp::Log10, "log10", 25, [](double x) { return std::log10(x); },
   [](E g, E x, E) { return g * std::numbers::log10e / x; }},
  {UnaryOp::Asin, "asin", 25, [](double x) { return std::asin(x); },
   [](E g, E x, E) { return g / sqrt(one_less_square(x)); }},
  {UnaryOp::Acos, "acos", 25, [](double x) { return std::acos(x); },
   [](E g, E x, E) { return -g / sqrt(one_less_square(x)); }},
  {UnaryOp::Atan, "atan", 25, [](double x) { return std::atan(x); },
   [](E g, E x, E) { return g / (1 + x * x); }},
  {UnaryOp::Sinh, "sinh", 25, [](double x) { return std::sinh(x); },
   [](E g, E x, E) { return g * cosh(x); }},
  {UnaryOp::Cosh, "cosh", 25, [](double x) { return std::cosh(x); },
   [](E g, E x, E) { return g * sinh(x); }},
  {UnaryOp::Asinh, "asinh", 50, [](double x) { return std::asinh(x); },
   [](E g, E x, E) { return g / hypot(x, 1); }},
  {UnaryOp::Acosh, "acosh", 50, [](double x) { return std::acosh(x); },
   [](E g, E x, E) { return g / (sqrt(x - 1) * sqrt(x + 1)); }},
  {UnaryOp::Atanh, "atanh", 50, [](double x) { return std::atanh(x); },
   [](E g, E x, E) { return g / one_less_square(x); }},
  {UnaryOp::Floor, "floor", 5, [](double x) { return std::floor(x); }, flat, Domain::Rounding},
  {UnaryOp::Ceil, "ceil", 5, [](double x) { return std::ceil(x); }, flat, Domain::Rounding},
  {UnaryOp::Round, "round", 5, [](double x) { return std::rint(x); }, flat, Domain::Rounding},
  {UnaryOp::Trunc, "trunc", 5, [](double x) { return std::trunc(x); }, flat, Domain::Rounding},
  {UnaryOp::IsNan, "isnan", 1, [](double x) -> double { return std::isnan(x); },
   nullptr, Domain::Tests},
  {UnaryOp::IsFinite, "isfinite", 1, [](double x) -> double { return std::isfinite(x); },
   nullptr, Domain::Tests},
  {UnaryOp::BitwiseInvert, "bitwise_invert", 1, [](double x) { return -1 - std::trunc(x); },
   nullptr, Domain::Bits},
};

constexpr BinaryRow kBinaryRows[] = {
  {BinaryOp::Add, "add", "+", 1, [](double a, double b) { return a + b; },
   [](E g, E, E, E) { return Pair{g, g}; }},
  {BinaryOp::Subtract, "subtract", "-", 1, [](double a, double b) { return a - b; },
   [](E g, E, E, E) { return Pair{g, -g}; }, Domain::Numbers},
  {BinaryOp::Multiply, "multiply", "*", 1, [](double a, double b) { return a * b; },
   [](E g, E a, E b, E) { return Pair{g * b, g * a}; }},
  {BinaryOp::Divide, "divide", "/", {20, 5}, [](double a, double b) { return a / b; },
   [](E g, E a, E b, E) { return Pair{g / b, -g * (a / b / b)}; }, Domain::Floats},
  {BinaryOp::Pow, "pow", nullptr, 100, [](double a, double b) { return std::pow(a, b); },
   [](E g, E a, E b, E y) {
     // The inner `where` keeps 0 * inf out of the second derivative.
     return Pair{where(b == 0, 0, g * (b * pow(where(b == 0, 1, a), b - 1))),
                 g * where((a == 0) * (b >= 0), 0, y * log(a))};
   }},
  {BinaryOp::Maximum, "maximum", nullptr, 1, larger,
   [](E g, E a, E b, E) {
     return Pair{unless_beaten(g, a == b, a < b), unless_beaten(g, a == b, a > b)};
   }},
  {BinaryOp::Minimum, "minimum", nullptr, 1, smaller,
   [](E g, E a, E b, E) {
     return Pair{unless_beaten(g, a == b, a > b), unless_beaten(g, a == b, a < b)};
   }},
  {BinaryOp::Equal, "equal", "==", 1, [](double a, double b) -> double { return a == b; }},
  {BinaryOp::NotEqual, "not_equal", "!=", 1, [](double a, double b) -> double { return a != b; }},
  {BinaryOp::Less, "less", "<", 1, [](double a, double b) -> double { return a < b; }},
  {BinaryOp::LessEqual, "less_equal", "<=", 1, [](double a, double b) -> double { return a <= b; }},
  {BinaryOp::Greater, "greater", ">", 1, [](double a, double b) -> double { return a > b; }},
  {BinaryOp::GreaterEqual, "greater_equal", ">=", 1,
   [](double a, double b) -> double { return a >= b; }},
  {BinaryOp::Atan2, "atan2", nullptr, 50, [](double a, double b) { return std::atan2(a, b); },
   [](E g, E a, E b, E) {
     const Expr radius = hypot(a, where((a == 0) & (b == 0), 1, b));
     return Pair{g * (b / radius / radius), -g * (a / radius / radius)};
   }, Domain::Floats},
  {BinaryOp::Hypot, "hypot", nullptr, 20, [](double a, double b) { return std::hypot(a, b); },
   [](E g, E a, E b, E y) {
     const Expr radius = where(y == 0, 1, y);
     return Pair{g * (a / radius), g * (b / radius)};
   }, Domain::Floats},
  {BinaryOp::LogAddExp, "logaddexp", nullptr, 50, log_add_exp,
   [](E g, E a, E b, E) { return Pair{g * sigmoid(a - b), g * sigmoid(b - a)}; }, Domain::Floats},
  {BinaryOp::Copysign, "copysign", nullptr, 1,
   [](double a, double b) { return std::copysign(a, b); },
   [](E g, E a, E, E y) { return Pair{g * sign(a) * sign(y), 0.0}; }, Domain::Floats},
  {BinaryOp::NextAfter, "nextafter", nullptr, 20,
   [](double a, double b) { return std::nextafter(a, b); },
   [](E g, E a, E b, E) { return Pair{where(a == b, 0, g), 0.0}; }, Domain::Floats},
  {BinaryOp::FloorDivide, "floor_divide", "//", 100, floored_quotient,
   [](E, E, E, E) { return Pair{0.0, 0.0}; }, Domain::Numbers},
  {BinaryOp::Remainder, "remainder", "%", 100, floored_remainder,
   [](E g, E a, E b, E) { return Pair{g, -g * floor_divide(a, b)}; }, Domain::Numbers},
  {BinaryOp::BitwiseAnd, "bitwise_and", "&", 1, on_bits<std::bit_and<>>, nullptr, Domain::Bits},
  {BinaryOp::BitwiseOr, "bitwise_or", "|", 1, on_bits<std::bit_or<>>, nullptr, Domain::Bits},
  {BinaryOp::BitwiseXor, "bitwise_xor", "^", 1, on_bits<std::bit_xor<>>, nullptr, Domain::Bits},
  {BinaryOp::BitwiseLeftShift, "bitwise_left_shift", "<<", 1, on_bits<ShiftLeft>,
   nullptr, Domain::Integers},
  {BinaryOp::BitwiseRightShift, "bitwise_right_shift", ">>", 1, on_bits<ShiftRight>,
   nullptr, Domain::Integers},
};
// clang-format on

struct ReduceRow {
  ReduceOp op;
  const char* name;
  double identity;
  BinaryOp combine;
};

constexpr ReduceRow kReduceRows[] = {
    {ReduceOp::Sum, "sum", 0, BinaryOp::Add},
    {ReduceOp::Max, "max", -std::numeric_limits<double>::infinity(), BinaryOp::Maximum},
    {ReduceOp::Min, "min", std::numeric_limits<double>::infinity(), BinaryOp::Minimum},
    {ReduceOp::Prod, "prod", 1, BinaryOp::Multiply},
    {ReduceOp::LogSumExp, "logsumexp", -std::numeric_limits<double>::infinity(),
     BinaryOp::LogAddExp},
};

struct ActivationRow {
  Activation op;
  std::optional<UnaryOp> unary;
  bool gradient_reads_result;
};

constexpr ActivationRow kActivationRows[] = {
    {Activation::None, std::nullopt, false},  {Activation::Relu, UnaryOp::Relu, true},
    {Activation::Gelu, UnaryOp::Gelu, false}, {Activation::GeluTanh, UnaryOp::GeluTanh, false},
    {Activation::Silu, UnaryOp::Silu, false}, {Activation::Sigmoid, UnaryOp::Sigmoid, true},
    {Activation::Tanh, UnaryOp::Tanh, true},
};

/// The ops of a table. Its rows must be in the order of their enum, or this does not compile.
template <const auto& Rows>
constexpr auto kOpsOf = [] {
  std::array<decltype(Rows[0].op), std::size(Rows)> ops{};
  for (size_t i = 0; i < ops.size(); ++i) {
    if (static_cast<size_t>(Rows[i].op) != i) throw std::logic_error("a row is out of order");
    ops[i] = Rows[i].op;
  }
  return ops;
}();

template <class Row, size_t Count, class Op>
const Row& find_row(const Row (&rows)[Count], Op op) {
  const auto index = static_cast<size_t>(op);
  if (index >= Count) fail<InvalidArgument>("op", index, " is no value of its enum");
  return rows[index];
}

}  // namespace

const UnaryRow& row_of(UnaryOp op) { return find_row(kUnaryRows, op); }
const BinaryRow& row_of(BinaryOp op) { return find_row(kBinaryRows, op); }

// clang-format off
template <> std::span<const UnaryOp> all<UnaryOp>() { return kOpsOf<kUnaryRows>; }
template <> std::span<const BinaryOp> all<BinaryOp>() { return kOpsOf<kBinaryRows>; }
template <> std::span<const ReduceOp> all<ReduceOp>() { return kOpsOf<kReduceRows>; }
template <> std::span<const Activation> all<Activation>() { return kOpsOf<kActivationRows>; }
// clang-format on

std::string_view name(UnaryOp op) { return row_of(op).name; }
std::string_view name(BinaryOp op) { return row_of(op).name; }
std::string_view name(ReduceOp op) { return find_row(kReduceRows, op).name; }

std::string_view name(Activation activation) {
  const std::optional<UnaryOp> op = find_row(kActivationRows, activation).unary;
  return op ? name(*op) : "none";
}

Activation parse_activation(std::string_view text) {
  return parse_name("activation", text, all<Activation>());
}

double eval(UnaryOp op, double x) { return row_of(op).eval(x); }
double eval(BinaryOp op, double a, double b) { return row_of(op).eval(a, b); }
double identity(ReduceOp op) { return find_row(kReduceRows, op).identity; }

double combine(ReduceOp op, double a, double b) {
  return eval(find_row(kReduceRows, op).combine, a, b);
}

Expr activate(Activation activation, const Expr& x) {
  const std::optional<UnaryOp> op = find_row(kActivationRows, activation).unary;
  return op ? unary(*op, x) : x;
}

Expr activation_gradient(Activation activation, const Expr& g, const Expr& x, const Expr& y) {
  const std::optional<UnaryOp> op = find_row(kActivationRows, activation).unary;
  return op ? row_of(*op).gradient(g, x, y) : g;
}

bool gradient_reads_result(Activation activation) {
  return find_row(kActivationRows, activation).gradient_reads_result;
}

}  // namespace tenfuse
