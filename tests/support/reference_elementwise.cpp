#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numbers>

#include "support/formats.hpp"
#include "support/reference.hpp"

namespace tenfuse::reference {
namespace {

constexpr double kCubic = 0.044715;
const double kRootTwoOverPi = std::sqrt(2 / std::numbers::pi);

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double normal_cdf(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }
double normal_pdf(double x) { return kRootTwoOverPi / 2 * std::exp(-x * x / 2); }
// (1 + tanh(u)) / 2 is logistic(2u), which does not cancel.
double tanh_cdf(double x) { return logistic(2 * kRootTwoOverPi * (x + kCubic * x * x * x)); }

/// How far `moved` is from `value`; without limit where a small change leaves the domain.
double distance(double moved, double value) {
  return std::isnan(moved) ? std::numeric_limits<double>::infinity() : std::abs(moved - value);
}

bool is_exact(UnaryOp op) { return op <= UnaryOp::Relu || op >= UnaryOp::Floor; }

/// Exact, since `fmod` is, but for the last sum.
double floored_remainder(double a, double b) {
  const double rest = std::fmod(a, b);
  return std::copysign(rest != 0 && std::signbit(a) != std::signbit(b) ? rest + b : rest, b);
}

double floored_quotient(double a, double b) {
  if (!std::isfinite(a / b) || std::isinf(b)) return a / b;
  const long double multiple = static_cast<long double>(a) - floored_remainder(a, b);
  return std::copysign(static_cast<double>(std::round(multiple / b)), a / b);
}

/// The sum of the place values at which `holds` does, in two's complement.
template <class Holds>
double digit_by_digit(double a, double b, Holds holds) {
  const auto digit = [](double x, int place) {
    return std::fmod(std::floor(std::ldexp(std::trunc(x), -place)), 2) != 0;
  };
  constexpr int kSignPlace = 52;
  double total = holds(digit(a, kSignPlace), digit(b, kSignPlace)) ? -std::ldexp(1, kSignPlace) : 0;
  for (int place = 0; place < kSignPlace; ++place) {
    if (holds(digit(a, place), digit(b, place))) total += std::ldexp(1, place);
  }
  return total;
}

int shift_count(double count) { return count < 0 || count > 63 ? 64 : static_cast<int>(count); }

/// The absolute error allowed beside the relative one, where a formula cancels or where GPUs bound
/// only that. A half's activation may be a fast approximation, to a sixteenth of the half's gap.
double absolute_error(UnaryOp op, const Array& x, double value) {
  const double fast = std::min(epsilon(x.dtype), epsilon(DType::BFloat16)) / 16;
  switch (op) {
    case UnaryOp::Negative:
    case UnaryOp::Abs:
    case UnaryOp::Sign:
    case UnaryOp::Relu:
    case UnaryOp::Exp:
    case UnaryOp::Sqrt:
    case UnaryOp::Expm1:
    case UnaryOp::Exp2:
    case UnaryOp::Log1p:
    case UnaryOp::Log2:
    case UnaryOp::Log10:
    case UnaryOp::Asin:
    case UnaryOp::Acos:
    case UnaryOp::Atan:
    case UnaryOp::Sinh:
    case UnaryOp::Cosh:
    case UnaryOp::Asinh:
    case UnaryOp::Acosh:
    case UnaryOp::Atanh:
    case UnaryOp::Floor:
    case UnaryOp::Ceil:
    case UnaryOp::Round:
    case UnaryOp::Trunc:
    case UnaryOp::IsNan:
    case UnaryOp::IsFinite:
    case UnaryOp::BitwiseInvert:
      return 0;
    case UnaryOp::Log:
    case UnaryOp::Sin:
    case UnaryOp::Cos:
      return 4 * x.epsilon();
    case UnaryOp::Tanh:
    case UnaryOp::Erf:
    case UnaryOp::Sigmoid:
      return itemsize(x.dtype) < 4 ? fast : 0;
    case UnaryOp::Gelu:
    case UnaryOp::GeluTanh:
    case UnaryOp::Silu:
      return std::max(x.epsilon(), fast) * std::min(std::abs(value), 8.0);
    case UnaryOp::GeluSlope:
    case UnaryOp::GeluTanhSlope:
    case UnaryOp::SiluSlope:
      break;
  }
  return 4 * std::max(x.epsilon(), fast);
}

/// `x` as an operand of a kernel on `shape` and `dtype`, which rounds a finer number first.
Array as_operand(const Array& x, const Shape& shape, DType dtype) {
  Array operand = broadcast_to(x, shape);
  if (compute_type(dtype) != DType::Float32 || epsilon(x.dtype) >= epsilon(DType::Float32)) {
    return operand;
  }
  for (int64_t i = 0; i < operand.size(); ++i) {
    const double value = operand.values[i];
    if (std::isfinite(value)) operand.errors[i] += std::abs(static_cast<float>(value) - value);
  }
  return operand;
}

/// The rounding of one binary op, in epsilons. `pow` may be exp(b * log(a)).
double roundings(BinaryOp op, double b, double result) {
  if (op == BinaryOp::Pow) {
    return result == 0 ? 0 : 8 + 4 * std::abs(b) + 4 * std::abs(std::log(std::abs(result)));
  }
  if (op == BinaryOp::Divide || op == BinaryOp::Hypot) return 3;
  if (op == BinaryOp::Atan2 || op == BinaryOp::LogAddExp) return 4;
  if (op == BinaryOp::FloorDivide) return std::abs(result) > 0x1p23 ? 2 : 0;
  return op < BinaryOp::Divide || op == BinaryOp::Remainder ? 1 : 0;
}

}  // namespace

double formula(UnaryOp op, double x) {
  switch (op) {
    case UnaryOp::Negative:
      return -x;
    case UnaryOp::Abs:
      return std::abs(x);
    case UnaryOp::Sign:
      return (x > 0) - (x < 0);
    case UnaryOp::Relu:
      return x < 0 ? 0 : x;
    case UnaryOp::Exp:
      return std::exp(x);
    case UnaryOp::Log:
      return std::log(x);
    case UnaryOp::Sqrt:
      return std::sqrt(x);
    case UnaryOp::Sin:
      return std::sin(x);
    case UnaryOp::Cos:
      return std::cos(x);
    case UnaryOp::Tanh:
      return std::tanh(x);
    case UnaryOp::Erf:
      return std::erf(x);
    case UnaryOp::Gelu:
      return x * normal_cdf(x);
    case UnaryOp::GeluTanh:
      return x * tanh_cdf(x);
    case UnaryOp::Sigmoid:
      return logistic(x);
    case UnaryOp::Silu:
      return x * logistic(x);
    case UnaryOp::GeluSlope:
      return normal_cdf(x) + x * normal_pdf(x);
    case UnaryOp::GeluTanhSlope:
      return tanh_cdf(x) * (1 + x * tanh_cdf(-x) * 2 * kRootTwoOverPi * (1 + 3 * kCubic * x * x));
    case UnaryOp::Expm1:
      return static_cast<double>(expm1l(x));
    case UnaryOp::Exp2:
      return static_cast<double>(exp2l(x));
    case UnaryOp::Log1p:
      return static_cast<double>(log1pl(x));
    case UnaryOp::Log2:
      return static_cast<double>(log2l(x));
    case UnaryOp::Log10:
      return static_cast<double>(log10l(x));
    case UnaryOp::Asin:
      return static_cast<double>(asinl(x));
    case UnaryOp::Acos:
      return static_cast<double>(acosl(x));
    case UnaryOp::Atan:
      return static_cast<double>(atanl(x));
    case UnaryOp::Sinh:
      return static_cast<double>(sinhl(x));
    case UnaryOp::Cosh:
      return static_cast<double>(coshl(x));
    case UnaryOp::Asinh:
      return static_cast<double>(asinhl(x));
    case UnaryOp::Acosh:
      return static_cast<double>(acoshl(x));
    case UnaryOp::Atanh:
      return static_cast<double>(atanhl(x));
    case UnaryOp::Floor:
      return static_cast<double>(floorl(x));
    case UnaryOp::Ceil:
      return static_cast<double>(ceill(x));
    case UnaryOp::Round:
      return x - std::remainder(std::isinf(x) ? 0 : x, 1.0);
    case UnaryOp::Trunc:
      return static_cast<double>(truncl(x));
    case UnaryOp::IsNan:
      return std::fpclassify(x) == FP_NAN;
    case UnaryOp::IsFinite:
      return std::abs(x) <= std::numeric_limits<double>::max();
    case UnaryOp::BitwiseInvert:
      return digit_by_digit(x, 0, [](bool digit, bool) { return !digit; });
    case UnaryOp::SiluSlope:
      break;
  }
  return logistic(x) * (1 + x * logistic(-x));
}

double formula(BinaryOp op, double a, double b) {
  switch (op) {
    case BinaryOp::Add:
      return a + b;
    case BinaryOp::Subtract:
      return a - b;
    case BinaryOp::Multiply:
      return a * b;
    case BinaryOp::Divide:
      return a / b;
    case BinaryOp::Pow:
      return std::pow(a, b);
    case BinaryOp::Maximum:
      return std::isnan(b) ? b : std::max(a, b);
    case BinaryOp::Minimum:
      return std::isnan(b) ? b : std::min(a, b);
    case BinaryOp::Equal:
      return a == b;
    case BinaryOp::NotEqual:
      return a != b;
    case BinaryOp::Less:
      return a < b;
    case BinaryOp::LessEqual:
      return a <= b;
    case BinaryOp::Greater:
      return a > b;
    case BinaryOp::Atan2:
      return static_cast<double>(atan2l(a, b));
    case BinaryOp::Hypot:
      return static_cast<double>(hypotl(a, b));
    case BinaryOp::LogAddExp:
      return static_cast<double>(logl(expl(a) + expl(b)));
    case BinaryOp::Copysign:
      return std::signbit(b) ? -std::abs(a) : std::abs(a);
    case BinaryOp::NextAfter:
      return std::nexttoward(a, b);
    case BinaryOp::FloorDivide:
      return floored_quotient(a, b);
    case BinaryOp::Remainder:
      return floored_remainder(a, b);
    case BinaryOp::BitwiseAnd:
      return digit_by_digit(a, b, std::logical_and());
    case BinaryOp::BitwiseOr:
      return digit_by_digit(a, b, std::logical_or());
    case BinaryOp::BitwiseXor:
      return digit_by_digit(a, b, std::not_equal_to());
    case BinaryOp::BitwiseLeftShift:
      return std::remainder(std::ldexp(std::trunc(a), shift_count(b)), 0x1p64);
    case BinaryOp::BitwiseRightShift:
      return std::floor(std::ldexp(std::trunc(a), -shift_count(b)));
    case BinaryOp::GreaterEqual:
      break;
  }
  return a >= b;
}

Array unary(UnaryOp op, const Array& x) {
  Array y(x.shape, x.dtype);
  const double eps = is_exact(op) ? 0 : x.epsilon();
  for (int64_t i = 0; i < y.size(); ++i) {
    const double argument = x.values[i];
    const double value = y.values[i] = formula(op, argument);
    if (!std::isfinite(argument) || !std::isfinite(value)) continue;
    // A function may be right for an argument that is two roundings away.
    const double shift = x.errors[i] + 2 * eps * std::abs(argument);
    y.errors[i] = std::max(distance(formula(op, argument - shift), value),
                           distance(formula(op, argument + shift), value)) +
                  8 * eps * std::abs(value) + absolute_error(op, x, argument);
  }
  return y;
}

Array binary(BinaryOp op, const Array& a, const Array& b) {
  Array y(broadcast_shapes(a.shape, b.shape), coarser(a.dtype, b.dtype));
  const Array left = as_operand(a, y.shape, y.dtype);
  const Array right = as_operand(b, y.shape, y.dtype);
  const double eps = y.epsilon();
  for (int64_t i = 0; i < y.size(); ++i) {
    const double u = left.values[i];
    const double v = right.values[i];
    const double value = y.values[i] = formula(op, u, v);
    if (!std::isfinite(value) || !std::isfinite(u) || !std::isfinite(v)) continue;
    double error = 0;
    if (left.errors[i] != 0 || right.errors[i] != 0) {
      for (const double du : {-left.errors[i], left.errors[i]}) {
        for (const double dv : {-right.errors[i], right.errors[i]}) {
          error = std::max(error, distance(formula(op, u + du, v + dv), value));
        }
      }
    }
    // The logarithm of a sum near 1 has the sum's absolute error.
    if (op == BinaryOp::LogAddExp) error += 2 * eps;
    y.errors[i] = error + roundings(op, v, value) * eps * std::abs(value);
  }
  return y;
}

Array activate(Activation activation, const Array& x) {
  switch (activation) {
    case Activation::Relu:
      return relu(x);
    case Activation::Gelu:
      return unary(UnaryOp::Gelu, x);
    case Activation::GeluTanh:
      return unary(UnaryOp::GeluTanh, x);
    case Activation::Silu:
      return unary(UnaryOp::Silu, x);
    case Activation::Sigmoid:
      return sigmoid(x);
    case Activation::Tanh:
      return tanh(x);
    case Activation::None:
      break;
  }
  return x;
}

Array slope(Activation activation, const Array& x) {
  // Sigmoid and tanh take their slope from the output as it was stored.
  const auto output = [&] { return astype(activate(activation, x), x.dtype); };
  switch (activation) {
    case Activation::Relu:
      return x > 0;
    case Activation::Gelu:
      return unary(UnaryOp::GeluSlope, x);
    case Activation::GeluTanh:
      return unary(UnaryOp::GeluTanhSlope, x);
    case Activation::Silu:
      return unary(UnaryOp::SiluSlope, x);
    case Activation::Sigmoid:
      return output() * (1 - output());
    case Activation::Tanh:
      return 1 - output() * output();
    case Activation::None:
      break;
  }
  return 1;
}

Array where(const Array& condition, const Array& a, const Array& b) {
  Array y(broadcast_shapes(condition.shape, broadcast_shapes(a.shape, b.shape)),
          coarser(a.dtype, b.dtype));
  const Array mask = broadcast_to(condition, y.shape);
  const Array yes = as_operand(a, y.shape, y.dtype);
  const Array no = as_operand(b, y.shape, y.dtype);
  for (int64_t i = 0; i < y.size(); ++i) {
    const Array& chosen = mask.values[i] != 0 ? yes : no;
    y.values[i] = chosen.values[i];
    y.errors[i] = mask.errors[i] == 0
                      ? chosen.errors[i]
                      : distance(yes.values[i], no.values[i]) + yes.errors[i] + no.errors[i];
  }
  return y;
}

Array clip(const Array& x, const Array& low, const Array& high) {
  return binary(BinaryOp::Minimum, binary(BinaryOp::Maximum, x, low), high);
}

Array astype(const Array& x, DType dtype) {
  Array y = x;
  y.dtype = coarser(x.dtype, dtype);
  const double half_gap = epsilon(dtype) / 2;
  const double smallest = underflow(dtype);
  for (int64_t i = 0; i < y.size(); ++i) {
    if (!std::isfinite(y.values[i]) || (y.values[i] == 0 && y.errors[i] == 0)) continue;
    y.errors[i] += half_gap * (std::abs(y.values[i]) + y.errors[i]) + smallest;
  }
  return y;
}

Array abs(const Array& x) { return unary(UnaryOp::Abs, x); }
Array exp(const Array& x) { return unary(UnaryOp::Exp, x); }
Array log(const Array& x) { return unary(UnaryOp::Log, x); }
Array sqrt(const Array& x) { return unary(UnaryOp::Sqrt, x); }
Array tanh(const Array& x) { return unary(UnaryOp::Tanh, x); }
Array relu(const Array& x) { return unary(UnaryOp::Relu, x); }
Array sigmoid(const Array& x) { return unary(UnaryOp::Sigmoid, x); }
Array pow(const Array& a, const Array& b) { return binary(BinaryOp::Pow, a, b); }
Array operator-(const Array& x) { return unary(UnaryOp::Negative, x); }
Array operator+(const Array& a, const Array& b) { return binary(BinaryOp::Add, a, b); }
Array operator-(const Array& a, const Array& b) { return binary(BinaryOp::Subtract, a, b); }
Array operator*(const Array& a, const Array& b) { return binary(BinaryOp::Multiply, a, b); }
Array operator/(const Array& a, const Array& b) { return binary(BinaryOp::Divide, a, b); }
Array operator<(const Array& a, const Array& b) { return binary(BinaryOp::Less, a, b); }
Array operator>(const Array& a, const Array& b) { return binary(BinaryOp::Greater, a, b); }

}  // namespace tenfuse::reference
