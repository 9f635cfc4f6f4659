#include <algorithm>
#include <cmath>

#include "conformance/device_test.hpp"
#include "support/formats.hpp"

namespace tenfuse::test {
namespace {

using reference::float_ops;

bool needs_positive(UnaryOp op) {
  return op == UnaryOp::Log || op == UnaryOp::Sqrt ||
         (op >= UnaryOp::Log1p && op <= UnaryOp::Log10);
}

bool needs_below_one(UnaryOp op) {
  return op == UnaryOp::Asin || op == UnaryOp::Acos || op == UnaryOp::Atanh;
}

/// Values in the op's domain, at least `margin` from its ends.
Tensor arguments(Inputs& inputs, UnaryOp op, int64_t size, double scale, double margin = 0) {
  const double bound = std::min(scale, 1 - margin);
  if (needs_below_one(op)) return inputs.uniform({size}, -bound, bound);
  if (!needs_positive(op) && op != UnaryOp::Acosh) return inputs.normal({size}, {.scale = scale});
  const double low = margin + (op == UnaryOp::Acosh ? 1 : 0);
  return inputs.uniform({size}, low, low + 4 * scale * scale);
}

/// All but `nextafter`, whose result depends on the dtype.
std::vector<BinaryOp> rounding_ops() {
  std::vector<BinaryOp> ops = float_ops<BinaryOp>();
  std::erase(ops, BinaryOp::NextAfter);
  return ops;
}

/// These multiply by their argument, and PyTorch has NaN for some infinities.
bool is_defined_at_infinity(UnaryOp op) {
  return op < UnaryOp::Gelu || op == UnaryOp::Sigmoid || op > UnaryOp::SiluSlope;
}

CONFORMANCE_SUITE(Unary, cases(floats(), float_ops<UnaryOp>()));

TEST_P(Unary, MatchesItsFormula) {
  const auto op = variant<UnaryOp>();
  for (const int64_t size : {1, 7, 64, 1031}) {
    for (const double scale : {0.01, 1.0, 6.0}) {
      const Tensor x = arguments(*this, op, size, scale);
      const Tensor y = unary(op, x);
      ASSERT_EQ(y.dtype(), reference::is_test(op) ? DType::Bool : dtype());
      ASSERT_TRUE(matches(y, unary(op, host(x)))) << "scale " << scale;
    }
  }
}

TEST_P(Unary, IsRightAtSpecialAndLargeValues) {
  const auto op = variant<UnaryOp>();
  std::vector<double> values = {0, -0.0, kNaN};
  for (const double value :
       {1e-4, 0.5, 1.0, 2.5, 11.0, 13.24, 20.625, 44.0, 80.0, 100.0, 1000.0, 60000.0}) {
    values.insert(values.end(), {value, -value});
  }
  if (op != UnaryOp::Sin && op != UnaryOp::Cos && dtype() != DType::Float16) {
    values.insert(values.end(), {1e-20, -1e-20, 1e12, -1e12});
  }
  if (is_defined_at_infinity(op)) values.insert(values.end(), {kInf, -kInf});
  const Tensor x = tensor(values);
  EXPECT_TRUE(matches(unary(op, x), unary(op, host(x)))) << x;
}

TEST_P(Unary, GradientMatchesDifferencesUnlessItTests) {
  const auto op = variant<UnaryOp>();
  const Tensor x = arguments(*this, op, 24, needs_positive(op) ? 1 : 1.5, 0.25);
  if (reference::is_test(op)) {
    EXPECT_FALSE(unary(op, leaves({x})[0]).requires_grad());
  } else if (op >= UnaryOp::Floor) {
    const Tensor leaf = leaves({x})[0];
    EXPECT_TRUE(equals(grad(unary(op, leaf), {leaf}, x)[0], Array({24}, dtype())));
  } else {
    EXPECT_TRUE(gradients_match([op](const auto& in) { return unary(op, in[0]); }, {x}));
  }
}

CONFORMANCE_SUITE(Binary, cases(floats(), rounding_ops()));

TEST_P(Binary, MatchesItsFormula) {
  const auto op = variant<BinaryOp>();
  for (const int64_t size : {1, 7, 64, 1031}) {
    const Tensor a = op == BinaryOp::Pow ? uniform({size}, 0.1, 4) : normal({size});
    const Tensor b = normal({size});
    const Tensor y = binary(op, a, b);
    ASSERT_EQ(y.dtype(), is_comparison(op) ? DType::Bool : dtype());
    ASSERT_TRUE(matches(y, binary(op, host(a), host(b))));
  }
}

TEST_P(Binary, IsRightForEveryPairOfSpecialValues) {
  const auto op = variant<BinaryOp>();
  const std::vector<double> values = {0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, kInf, -kInf, kNaN};
  const Shape shape = {std::ssize(values), std::ssize(values)};
  const Array a = broadcast_to(Array({shape[0], 1}, values), shape);
  const Array b = matrix_transpose(a);
  const Tensor left = place(a, dtype(), device());
  const Tensor right = place(b, dtype(), device());
  EXPECT_TRUE(matches(binary(op, left, right), binary(op, host(left), host(right))))
      << "rows and columns are " << tensor(values);
}

TEST_P(Binary, GradientMatchesDifferencesUnlessItCompares) {
  const auto op = variant<BinaryOp>();
  // No quotient is a whole number, where these would jump.
  const bool jumps = op == BinaryOp::FloorDivide || op == BinaryOp::Remainder;
  const Tensors inputs = jumps ? Tensors{uniform({24}, -2.8, -2.5), uniform({24}, 1, 1.2)}
                               : Tensors{uniform({24}, 0.5, 2), uniform({24}, 0.5, 2)};
  if (is_comparison(op)) {
    EXPECT_FALSE(binary(op, leaves(inputs)[0], inputs[1]).requires_grad());
  } else {
    EXPECT_TRUE(gradients_match([op](const auto& in) { return binary(op, in[0], in[1]); }, inputs));
  }
}

CONFORMANCE_SUITE(NextAfter, cases({DType::Float64, DType::Float32, DType::Float16, DType::BFloat16,
                                    DType::Float8E5M2, DType::Float8E4M3FN}));

TEST_P(NextAfter, GivesTheNeighbourInTheDType) {
  const Tensor a = tensor({1, 1, -1, -1, 1.5, 2, kNaN, 1});
  const Tensor b = tensor({2, 0, -2, 2, 2, 2, 1, kNaN});
  const double gap = reference::epsilon(dtype());
  EXPECT_TRUE(has_values(nextafter(a, b),
                         {1 + gap, 1 - gap / 2, -1 - gap, -1 + gap / 2, 1.5 + gap, 2, kNaN, kNaN}));
}

CONFORMANCE_SUITE(Elementwise, cases(floats()));

TEST_P(Elementwise, OperandsBroadcast) {
  const std::pair<Shape, Shape> pairs[] = {{{33, 70}, {70}},   {{33, 70}, {33, 1}},
                                           {{33, 1}, {1, 70}}, {{300, 3}, {3}},
                                           {{33, 70}, {}},     {{2, 1, 3, 1, 5}, {4, 1, 6, 1}},
                                           {{}, {}},           {{0, 3}, {3}}};
  for (const auto& [left, right] : pairs) {
    const Tensor a = normal(left);
    const Tensor b = normal(right);
    EXPECT_TRUE(matches(a - b, host(a) - host(b))) << left << " - " << right;
  }
}

TEST_P(Elementwise, BroadcastGradientsAreSummedToTheirShapes) {
  const Formula product = [](const auto& in) { return in[0] * in[1]; };
  for (const Shape& shape : {Shape{5}, Shape{4, 1}, Shape{3, 1, 5}, Shape{}}) {
    EXPECT_TRUE(gradients_match(product, {normal({3, 4, 5}), normal(shape)})) << shape;
  }
}

TEST_P(Elementwise, LongBroadcastGradientsAreSummedInFullPrecision) {
  for (const Shape& shape : {Shape{3001, 70}, Shape{5, 20001}, Shape{20001, 3}}) {
    const Tensors in = leaves({normal({shape[1]}), normal({shape[0], 1})});
    const Tensor x = normal(shape);
    const Tensor g = normal(shape);
    const Array terms = host(g) * host(x);
    EXPECT_TRUE(matches(grad(x * in[0], {in[0]}, g)[0], sum(terms, {0})));
    EXPECT_TRUE(matches(grad(x * in[1], {in[1]}, g)[0], sum(terms, {1}, true)));
  }
}

TEST_P(Elementwise, NumbersStandOnEitherSide) {
  const Tensor x = uniform({37}, 0.5, 2);
  EXPECT_TRUE(matches(x * 0.1, host(x) * 0.1));
  EXPECT_TRUE(matches(3 - x, 3 - host(x)));
  EXPECT_TRUE(matches(x > 1, host(x) > 1));
  EXPECT_EQ((x * 0.1).dtype(), dtype());
}

TEST_P(Elementwise, NegativeBasesHaveIntegerPowers) {
  const Tensor x = tensor({-2, 0, 0.5});
  EXPECT_TRUE(has_values(pow(x, 3), {-8, 0, 0.125}));
  EXPECT_TRUE(matches(pow(x, 11), pow(host(x), 11)));
  EXPECT_TRUE(matches(pow(x, -2), pow(host(x), -2)));
  EXPECT_TRUE(matches(pow(x, 2.5), pow(host(x), 2.5)));
}

TEST_P(Elementwise, WhereChoosesAndIgnoresTheOtherSide) {
  const Tensor mask = tensor({1, 0, 1}, {.dtype = DType::Bool});
  EXPECT_TRUE(has_values(where(mask, tensor({1, kNaN, 3}), tensor({kInf, 5, kNaN})), {1, 5, 3}));
  EXPECT_TRUE(gradients_match([](const auto& in) { return where(in[0], in[1], in[2]); },
                              {normal({24}, {.dtype = DType::Bool}), normal({24}), normal({24})}));
}

TEST_P(Elementwise, ClipLimitsAndKeepsNan) {
  EXPECT_TRUE(has_values(clip(tensor({-kInf, 0.25, 3, kNaN}), -1, 1), {-1, 0.25, 1, kNaN}));
  EXPECT_TRUE(
      gradients_match([](const auto& in) { return clip(in[0], -0.51, 0.77); }, {normal({24})}));
}

TEST_P(Elementwise, BoolMultipliesAsAMask) {
  const Tensor x = normal({37});
  const Tensor mask = normal({37}, {.dtype = DType::Bool});
  EXPECT_EQ((x * mask).dtype(), dtype());
  EXPECT_TRUE(equals(x * mask, host(x) * host(mask)));
}

TEST_P(Elementwise, ATensorMayBeBothOperandsAndTheTarget) {
  Tensor x = normal({1031});
  const Array before = host(x);
  EXPECT_TRUE(matches(x * x, before * before));
  const Tensor same = x;
  x += x;
  EXPECT_TRUE(matches(same, before + before));
}

TEST_P(Elementwise, InPlaceOnAViewLeavesItsNeighboursAlone) {
  const Tensor x = tensor({2, 5}, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9});
  Tensor window = slice(x, 1, 1, 4, 2);
  window += 10;
  EXPECT_TRUE(has_values(x, {0, 11, 2, 13, 4, 5, 16, 7, 18, 9}));
}

TEST_P(Elementwise, InPlaceReadsAnOverlappingOperandFirst) {
  Tensor x = normal({67, 67});
  const Array before = host(x);
  x += matrix_transpose(x);
  EXPECT_TRUE(matches(x, before + matrix_transpose(before)));
}

CONFORMANCE_SUITE(ElementwiseLayout,
                  cases({DType::Float32, DType::BFloat16, DType::Int8}, kLayouts));

TEST_P(ElementwiseLayout, GivesTheValuesOfADenseCopy) {
  for (const Shape& shape : {Shape{129}, Shape{64, 32}, Shape{67, 131}, Shape{3, 5, 37}}) {
    const Tensor a = uniform(shape, -60, 60, {.layout = variant<Layout>()});
    const Tensor b = uniform(shape, -60, 60);
    EXPECT_TRUE(matches(a - b, host(a) - host(b)));
    EXPECT_TRUE(equals(clone(a), host(a)));
  }
}

CONFORMANCE_SUITE(Fp8Elementwise, cases(fp8s()));

TEST_P(Fp8Elementwise, ComputesInFloat32AndRoundsOnce) {
  const Tensor a = normal({1031}, {.scale = 20});
  const Tensor b = normal({1031}, {.scale = 20});
  EXPECT_EQ((a * b).dtype(), dtype());
  EXPECT_TRUE(matches(a * b, host(a) * host(b)));
}

CONFORMANCE_SUITE(Pointwise, cases());

TEST_P(Pointwise, GeluKeepsFourDigitsInItsTail) {
  EXPECT_TRUE(has_values(gelu(tensor({-5})), {-1.4332578e-6}, 1e-10));
}

TEST_P(Pointwise, TwelveAxesThatCannotMergeWork) {
  const Tensor x = normal(Shape::filled(kMaxRank, 2));
  const Shape axes = {11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0};
  EXPECT_TRUE(matches(permute_dims(x, axes) - x, permute_dims(host(x), axes) - host(x)));
}

TEST_P(Pointwise, ALargeTensorIsRightToItsLastElement) {
  const Tensor a = normal({1031, 517});
  const Tensor b = normal({517});
  EXPECT_TRUE(matches(a - b, host(a) - host(b)));
}

TEST_P(Pointwise, GradientsAtKinksArePyTorchs) {
  const Tensors in = leaves({tensor({0, 1}), tensor({0, 2})});
  const auto slope_of = [&](const Tensor& y, int input = 0) {
    return grad(y, {in[input]}, tensor({1, 1}))[0];
  };
  EXPECT_TRUE(has_values(slope_of(relu(in[0])), {0, 1}));
  EXPECT_TRUE(has_values(slope_of(abs(in[0])), {0, 1}));
  EXPECT_TRUE(has_values(slope_of(maximum(in[0], in[1])), {0.5, 0}));
  EXPECT_TRUE(has_values(slope_of(minimum(in[0], in[1])), {0.5, 1}));
  EXPECT_TRUE(has_values(slope_of(clip(in[0], 0, 1)), {1, 1}));
  EXPECT_TRUE(has_values(slope_of(pow(in[0], in[1])), {0, 2}, 1e-6));
  EXPECT_TRUE(has_values(slope_of(pow(in[0], in[1]), 1), {0, 0}, 1e-6));
}

TEST_P(Pointwise, DTypesMix) {
  const Tensor x = normal({37});
  for (const DType other : {DType::BFloat16, DType::Int64, DType::UInt8}) {
    SKIP_WITHOUT(other);
    const Tensor y = normal({37}, {.dtype = other});
    EXPECT_EQ((x + y).dtype(), DType::Float32);
    EXPECT_TRUE(matches(x + y, host(x) + host(y))) << other;
  }
}

CONFORMANCE_SUITE(SecondDerivative, cases({DType::Float64, DType::Float32}));

TEST_P(SecondDerivative, OfActivationsMatchesDifferences) {
  const Formula formula = [](const auto& in) {
    return activate(Activation::Gelu, in[0]) * activate(Activation::Silu, in[1]);
  };
  EXPECT_TRUE(second_derivatives_match(formula, {normal({12}), normal({12})}));
}

TEST_P(SecondDerivative, OfPowAndDivideMatchesDifferences) {
  EXPECT_TRUE(second_derivatives_match([](const auto& in) { return pow(in[0], in[1]) / in[1]; },
                                       {uniform({12}, 0.5, 2), uniform({12}, 0.5, 2)}));
}

/// `values` as integers of `dtype` hold them.
Array wrapped(Array values, DType dtype) {
  for (double& value : values.values) value = reference::convert(value, dtype, DType::Int64);
  return values;
}

/// Division stands for the ops that turn integers into floats.
std::vector<BinaryOp> integer_ops() {
  std::vector<BinaryOp> ops(all<BinaryOp>().begin(), all<BinaryOp>().end());
  std::erase_if(ops,
                [](BinaryOp op) { return op >= BinaryOp::Atan2 && op <= BinaryOp::NextAfter; });
  return ops;
}

CONFORMANCE_SUITE(IntegerBinary, cases(integers(), integer_ops()));

TEST_P(IntegerBinary, IsExactAndWraps) {
  const auto op = variant<BinaryOp>();
  const Tensor a = op == BinaryOp::Pow ? uniform({301}, -9, 10) : normal({301});
  const bool is_exponent = op == BinaryOp::Pow || op >= BinaryOp::BitwiseLeftShift;
  const Tensor b = is_exponent ? uniform({301}, 0, op == BinaryOp::Pow ? 7 : 40) : normal({301});
  const Tensor y = binary(op, a, b);
  if (op == BinaryOp::Divide) {
    EXPECT_EQ(y.dtype(), DType::Float32);
    EXPECT_TRUE(matches(y, astype(host(a), DType::Float32) / host(b)));
  } else {
    Array expected = binary(op, host(a), host(b));
    // A quotient or a remainder by 0.
    std::ranges::replace_if(
        expected.values, [](double x) { return !std::isfinite(x); }, 0);
    EXPECT_EQ(y.dtype(), is_comparison(op) ? DType::Bool : dtype());
    EXPECT_TRUE(equals(y, wrapped(expected, dtype())));
  }
}

CONFORMANCE_SUITE(IntegerUnary, cases(integers()));

TEST_P(IntegerUnary, IsExactOrPromotesToFloat32) {
  const Tensor x = normal({301});
  for (const UnaryOp op : {UnaryOp::Negative, UnaryOp::Abs, UnaryOp::Sign, UnaryOp::Relu,
                           UnaryOp::Round, UnaryOp::BitwiseInvert}) {
    EXPECT_EQ(unary(op, x).dtype(), dtype());
    EXPECT_TRUE(equals(unary(op, x), wrapped(unary(op, host(x)), dtype()))) << name(op);
  }
  EXPECT_EQ(tanh(x).dtype(), DType::Float32);
  EXPECT_TRUE(matches(tanh(x), tanh(astype(host(x), DType::Float32))));
}

TEST_P(Pointwise, WideIntegersStayExact) {
  SKIP_WITHOUT(DType::Int64);
  using Values = std::vector<int64_t>;
  constexpr int64_t kBig = (int64_t{1} << 60) + 1;
  const Tensor a = asarray<int64_t>({kBig, -kBig, 3'000'000'001, INT64_MAX}, {.device = device()});
  const Tensor b = asarray<int64_t>({3, -5, 3'000'000'001, 1}, {.device = device()});
  EXPECT_EQ((a + b).to_vector<int64_t>(), (Values{kBig + 3, -kBig - 5, 6'000'000'002, INT64_MIN}));
  EXPECT_EQ((a * b).to_vector<int64_t>(),
            (Values{3 * kBig, 5 * kBig, 9'000'000'006'000'000'001, INT64_MAX}));
  EXPECT_TRUE(has_values(a > kBig - 1, {1, 0, 0, 1}));
  const Tensor c = tensor({16'777'217, 2'147'483'647}, {.dtype = DType::Int32});
  EXPECT_TRUE(has_values(c + 2, {16'777'219, -2'147'483'647}));
}

TEST_P(Pointwise, NegativeIntegerPowersTruncate) {
  const Draw whole = {.dtype = DType::Int32};
  EXPECT_TRUE(has_values(pow(tensor({2, 1, -1, -1}, whole), tensor({-1, -5, -3, -2}, whole)),
                         {0, 1, -1, 1}));
}

TEST_P(Pointwise, BoolsAddAsOrAndMultiplyAsAnd) {
  const Tensor a = tensor({0, 0, 1, 1}, {.dtype = DType::Bool});
  const Tensor b = tensor({0, 1, 0, 1}, {.dtype = DType::Bool});
  EXPECT_EQ((a + b).dtype(), DType::Bool);
  EXPECT_TRUE(has_values(a + b, {0, 1, 1, 1}));
  EXPECT_TRUE(has_values(a * b, {0, 0, 0, 1}));
  EXPECT_TRUE(has_values(a != b, {0, 1, 1, 0}));
}

}  // namespace
}  // namespace tenfuse::test
