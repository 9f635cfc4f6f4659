// The errors that docs/cpu.md states, against the C library in a wider type.

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <numbers>
#include <random>

#include "platform/environment.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse {
namespace {

using Real = long double;

struct Claim {
  const char* name;
  UnaryOp op;
  Real (*exact)(Real);
  /// Between these, the error is at most `ulps` in float32, and twice that in float64.
  double low, high, ulps;
};

Real logistic(Real x) { return 1 / (1 + std::exp(-x)); }
Real exact_gelu(Real x) { return x * std::erfc(-x / std::numbers::sqrt2_v<Real>) / 2; }
Real exact_gelu_tanh(Real x) {
  return x * logistic(std::sqrt(8 / std::numbers::pi_v<Real>) * (x + 0.044715L * x * x * x));
}

const Claim kClaims[] = {
    {"exp", UnaryOp::Exp, [](Real x) { return std::exp(x); }, -104, 88.7, 2},
    {"log", UnaryOp::Log, [](Real x) { return std::log(x); }, 1e-44, 3e38, 2},
    {"tanh", UnaryOp::Tanh, [](Real x) { return std::tanh(x); }, -30, 30, 3},
    {"erf", UnaryOp::Erf, [](Real x) { return std::erf(x); }, -30, 30, 3},
    {"sin", UnaryOp::Sin, [](Real x) { return std::sin(x); }, -1e5, 1e5, 4},
    {"cos", UnaryOp::Cos, [](Real x) { return std::cos(x); }, -1e5, 1e5, 4},
    {"expm1", UnaryOp::Expm1, [](Real x) { return std::expm1(x); }, -100, 88.7, 3},
    {"exp2", UnaryOp::Exp2, [](Real x) { return std::exp2(x); }, -150, 127.9, 2},
    {"log1p", UnaryOp::Log1p, [](Real x) { return std::log1p(x); }, -1, 10, 2},
    {"log2", UnaryOp::Log2, [](Real x) { return std::log2(x); }, 1e-44, 3e38, 3},
    {"log10", UnaryOp::Log10, [](Real x) { return std::log10(x); }, 1e-44, 3e38, 3},
    {"asin", UnaryOp::Asin, [](Real x) { return std::asin(x); }, -1, 1, 3},
    {"acos", UnaryOp::Acos, [](Real x) { return std::acos(x); }, -1, 1, 2},
    {"atan", UnaryOp::Atan, [](Real x) { return std::atan(x); }, -100, 100, 3},
    {"sinh", UnaryOp::Sinh, [](Real x) { return std::sinh(x); }, -89.4, 89.4, 4},
    {"cosh", UnaryOp::Cosh, [](Real x) { return std::cosh(x); }, -89.4, 89.4, 3},
    {"asinh", UnaryOp::Asinh, [](Real x) { return std::asinh(x); }, -3e38, 3e38, 4},
    {"acosh", UnaryOp::Acosh, [](Real x) { return std::acosh(x); }, 1, 100, 4},
    {"atanh", UnaryOp::Atanh, [](Real x) { return std::atanh(x); }, -1, 1, 3},
    {"sigmoid", UnaryOp::Sigmoid, logistic, -87, 100, 4},
    {"silu", UnaryOp::Silu, [](Real x) { return x * logistic(x); }, -87, 100, 4},
    {"gelu", UnaryOp::Gelu, exact_gelu, 0, 100, 4},
    {"gelu_left", UnaryOp::Gelu, exact_gelu, -1, 0, 5},
    {"gelu_tail", UnaryOp::Gelu, exact_gelu, -13, -1, 400},
    {"gelu_tanh", UnaryOp::GeluTanh, exact_gelu_tanh, -1, 100, 4},
    {"gelu_tanh_tail", UnaryOp::GeluTanh, exact_gelu_tanh, -9.9, -1, 400},
};

/// Half of them evenly over the range, and half evenly over its orders of magnitude.
template <class T>
std::vector<T> arguments(const Claim& claim) {
  const size_t count = platform::environment_variable("TENFUSE_TEST_FULL") ? 4'000'000 : 40'000;
  std::mt19937_64 random(1);
  std::uniform_real_distribution<double> uniform(claim.low, claim.high), exponent(-150, 0);
  std::vector<T> values;
  while (values.size() < count) {
    const double scale =
        values.size() % 2 == 0 ? 1 : std::exp2(exponent(random) * (claim.high > 1e30 ? 2 : 0.2));
    const auto value = static_cast<T>(uniform(random) * scale);
    values.push_back(value >= claim.low && value <= claim.high ? value
                                                               : static_cast<T>(uniform(random)));
  }
  return values;
}

template <class T>
double ulps_off(T actual, Real exact) {
  if (actual == exact) return 0;  // Also an infinity, whose difference would be NaN.
  using Limits = std::numeric_limits<T>;
  const int exponent =
      std::max(exact == 0 ? INT32_MIN : std::ilogb(exact), Limits::min_exponent - 1);
  return static_cast<double>(std::ldexp(std::abs(actual - exact), Limits::digits - 1 - exponent));
}

template <class T>
void expect_claim(const Claim& claim) {
  const std::vector<T> x = arguments<T>(claim);
  const std::vector<T> y = unary(claim.op, asarray(x)).template to_vector<T>();
  double worst = 0;
  T where = 0;
  for (size_t i = 0; i < x.size() && !std::isnan(worst); ++i) {
    const double error = ulps_off(y[i], claim.exact(x[i]));
    if (error <= worst) continue;
    worst = error;
    where = x[i];
  }
  testing::Test::RecordProperty("ulps", std::to_string(worst));
  EXPECT_LE(worst, claim.ulps * (sizeof(T) == 8 ? 2 : 1)) << "at " << where;
}

/// At and around each multiple of pi / 2, where one of the two peaks and the other cancels.
template <class T>
void expect_right_at_quarter_turns() {
  std::vector<T> x;
  for (int turns = -640; turns <= 640; ++turns) {
    for (const Real offset : {0.0, 1e-9, 8.4e-5, -1.19e-4})
      x.push_back(static_cast<T>(turns * std::numbers::pi_v<Real> / 2 + offset));
  }
  for (const UnaryOp op : {UnaryOp::Sin, UnaryOp::Cos}) {
    const std::vector<T> y = unary(op, asarray(x)).template to_vector<T>();
    for (size_t i = 0; i < x.size(); ++i) {
      const Real exact = op == UnaryOp::Sin ? std::sin(Real{x[i]}) : std::cos(Real{x[i]});
      ASSERT_LE(ulps_off(y[i], exact), 4) << x[i];
      ASSERT_LE(std::abs(y[i]), 1) << x[i];
      ASSERT_TRUE(std::abs(exact) < 1 || y[i] == exact) << x[i];
    }
  }
}

TEST(KernelPeaks, SineAndCosineReachOneAndNeverPassIt) {
  expect_right_at_quarter_turns<float>();
  expect_right_at_quarter_turns<double>();
}

class KernelAccuracy : public testing::TestWithParam<Claim> {};

TEST_P(KernelAccuracy, Float32) { expect_claim<float>(GetParam()); }

TEST_P(KernelAccuracy, Float64) {
  if (std::numeric_limits<Real>::digits < 64) GTEST_SKIP() << "long double is no wider than double";
  expect_claim<double>(GetParam());
}

INSTANTIATE_TEST_SUITE_P(Functions, KernelAccuracy, testing::ValuesIn(kClaims),
                         [](const auto& info) { return info.param.name; });

TEST(KernelPower, Float32IsWithinOneUlp) {
  const Tensor base = exp(randn({20000}, {}, Generator(1)) * 3),
               exponent = randn({20000}, {}, Generator(2)) * 2;
  const std::vector<float> x = base.to_vector<float>(), y = exponent.to_vector<float>();
  const std::vector<float> power = pow(base, exponent).to_vector<float>();
  for (size_t i = 0; i < x.size(); ++i)
    ASSERT_LE(ulps_off(power[i], std::pow(Real{x[i]}, y[i])), 1);
}

TEST(KernelPosition, DoesNotChangeAnElementsValue) {
  // The large angles take another path than their neighbours in a vector.
  const Tensor x = exp(randn({3000}, {}, Generator(1)) * 4) * sign(randn({3000}, {}, Generator(2)));
  for (const UnaryOp op : all<UnaryOp>()) {
    if (op >= UnaryOp::IsNan) continue;  // These give no floats.
    const std::vector<float> whole = unary(op, x).to_vector<float>();
    for (const int64_t first : {1, 17, 2990}) {
      const std::vector<float> part = unary(op, slice(x, 0, first, {})).to_vector<float>();
      for (size_t i = 0; i < part.size(); ++i) {
        ASSERT_EQ(std::bit_cast<uint32_t>(part[i]), std::bit_cast<uint32_t>(whole[first + i]))
            << name(op);
      }
    }
  }
}

}  // namespace
}  // namespace tenfuse
