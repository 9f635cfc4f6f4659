// Epilogues and maps that a user writes.

#include <tuple>

#include "conformance/gemms.hpp"

namespace tenfuse::test {
namespace {

/// `fused_matmul(in[0], in[1], fn, in[2], ...)`, where `fn` also takes Arrays.
template <size_t... Operand, class Fn>
Formula fused_gemm(Fn fn) {
  return {[=](const Tensors& in) { return fused_matmul(in[0], in[1], fn, in[Operand]...); },
          [=](const Arrays& in) { return fn(matmul(in[0], in[1]), in[Operand]...); }};
}

Formula scaled_and_shifted() {
  return fused_gemm<2, 3>(
      [](auto acc, auto scale, auto shift) { return tanh(acc * scale) + shift; });
}

CONFORMANCE_SUITE(FusedMatmul, cases(floats()));

TEST_P(FusedMatmul, IsOneKernelOverRowsAndColumns) {
  for (const auto& [m, n, k] : {kOdd, kAligned, Sizes{3, 136, 520}}) {
    const Tensors in = {weight({m, k}), normal({k, n}), normal({m, 1}), normal({n})};
    EXPECT_EQ(launches([&] { EXPECT_TRUE(values_match(scaled_and_shifted(), in)); }), 1);
  }
}

TEST_P(FusedMatmul, OperandsBroadcastOverBatches) {
  const std::pair<Shape, Shape> pairs[] = {
      {{}, {3, 72, 40}}, {{3, 1, 40}, {3, 72, 1}}, {{3, 1, 1}, {72, 40}}};
  for (const auto& [scale, shift] : pairs) {
    EXPECT_TRUE(values_match(scaled_and_shifted(),
                             {weight({3, 72, 24}), normal({24, 40}), normal(scale), normal(shift)}))
        << scale << " and " << shift;
  }
}

TEST_P(FusedMatmul, GradientsAreSummedToEachOperandsShape) {
  const std::pair<Shape, Shape> pairs[] = {{{3, 1}, {7}}, {{}, {2, 3, 7}}, {{2, 1, 7}, {3, 7}}};
  for (const auto& [scale, shift] : pairs) {
    EXPECT_TRUE(gradients_match(scaled_and_shifted(),
                                {weight({2, 3, 5}), normal({5, 7}), normal(scale), normal(shift)}))
        << scale << " and " << shift;
  }
}

TEST_P(FusedMatmul, WritesSeveralResultsOfDifferentDTypes) {
  for (const auto& [m, n, k] : {kOdd, kAligned}) {
    const Tensor a = weight({m, k});
    const Tensor b = normal({k, n});
    const auto fn = [](const Expr& acc) {
      return std::tuple(sigmoid(acc), acc > 0, astype(acc * 2, DType::Float32));
    };
    std::array<Tensor, 3> y;
    EXPECT_EQ(launches([&] { y = fused_matmul(a, b, fn); }), 1);
    const Array acc = matmul(host(a), host(b));
    EXPECT_EQ(std::tuple(y[0].dtype(), y[1].dtype(), y[2].dtype()),
              std::tuple(dtype(), DType::Bool, DType::Float32));
    EXPECT_TRUE(matches(y[0], sigmoid(acc)));
    EXPECT_TRUE(matches(y[1], acc > 0));
    EXPECT_TRUE(matches(y[2], acc * 2));
  }
}

CONFORMANCE_SUITE(FusedOperand, cases({DType::BFloat16}, kAllDTypes));

TEST_P(FusedOperand, MayBeOfAnyDType) {
  const Draw draw = {.dtype = variant<DType>()};
  SKIP_WITHOUT(variant<DType>());
  const Formula formula = fused_gemm<2, 3>([](auto acc, auto matrix, auto row) {
    return acc * astype(matrix, DType::Float32) + astype(row, DType::Float32);
  });
  EXPECT_TRUE(values_match(formula, {weight({136, 24}), normal({24, 208}), normal({136, 208}, draw),
                                     normal({208}, draw)}));
}

CONFORMANCE_SUITE(Recipe, cases({DType::Float32, DType::BFloat16}));

TEST_P(Recipe, SquaredReluAndSoftCappingHaveTheirGradients) {
  const Tensors in = {weight({8, 16}), normal({16, 8})};
  EXPECT_TRUE(gradients_match(fused_gemm([](auto acc) { return pow(relu(acc), 2); }), in));
  EXPECT_TRUE(gradients_match(fused_gemm([](auto acc) { return 3 * tanh(acc / 3); }), in));
}

TEST_P(Recipe, DropoutTakesAMask) {
  const Formula dropout =
      fused_gemm<2>([](auto acc, auto keep) { return where(keep, acc / 0.9, 0); });
  EXPECT_TRUE(gradients_match(
      dropout, {weight({8, 16}), normal({16, 16}), normal({8, 16}, {.dtype = DType::Bool})}));
}

TEST_P(Recipe, EightOperandsFitOneKernel) {
  const auto [m, n, k] = kAligned;
  const Formula formula = fused_gemm<2, 3, 4, 5, 6, 7, 8, 9>(
      [](auto acc, auto a, auto b, auto c, auto d, auto e, auto f, auto g, auto h) {
        return (acc * a + b) * c - d * e + f * g - h;
      });
  const Tensors in = {weight({m, k}), normal({k, n}), normal({m, n}), normal({n}),
                      normal({m, 1}), normal({m, n}), normal({}),     normal({m, n}),
                      normal({m, n}), normal({m, n})};
  EXPECT_EQ(launches([&] { EXPECT_TRUE(values_match(formula, in)); }), 1);
}

TEST_P(Recipe, AnFp8ResultIsScaledAndSaturates) {
  SKIP_WITHOUT(DType::Float8E4M3FN);
  const Formula formula =
      fused_gemm([](auto acc) { return astype(acc * 200, DType::Float8E4M3FN); });
  const Tensor a = weight({136, 24});
  const Tensor b = normal({24, 208});
  const Tensor y = formula.on_tensors({a, b});
  EXPECT_EQ(y.dtype(), DType::Float8E4M3FN);
  EXPECT_TRUE(matches(y, clip(matmul(host(a), host(b)) * 200, -448, 448)));
}

TEST_P(Recipe, ChangingNumbersAndSizesNeverCompileAgain) {
  const Tensor a = weight({40, 24});
  const Tensor b = normal({24, 40});
  const Epilogue traced([](const Expr& acc, const Expr& scale) { return acc * scale; });
  int64_t compiles = 0;
  for (const double scale : {0.3, 1.0, 0.0, 2.0, -7.5}) {
    const Array expected = matmul(host(a), host(b)) * scale;
    EXPECT_TRUE(
        matches(fused_matmul(a, b, [=](const Expr& acc) { return acc * scale; }), expected));
    EXPECT_TRUE(matches(fused_matmul(a, b, traced, scale), expected));
    const Tensor x = normal({64 + 8 * below(8)});
    EXPECT_TRUE(matches(x * scale, host(x) * scale));
    if (scale == 0.3) compiles = stats().compiles;
  }
  EXPECT_EQ(stats().compiles, compiles);
}

CONFORMANCE_SUITE(Dequantize, cases({DType::Int8, DType::Float8E4M3FN, DType::Float8E5M2}));

TEST_P(Dequantize, ScalesByRowAndColumn) {
  const Draw single = {.dtype = DType::Float32};
  const Formula formula = fused_gemm<2, 3, 4>([](auto acc, auto rows, auto columns, auto bias) {
    return astype(acc * rows * columns + bias, DType::BFloat16);
  });
  for (const auto& [m, n, k] : {kOdd, Sizes{136, 208, 272}}) {
    EXPECT_TRUE(values_match(
        formula,
        {normal({m, k}), normal({k, n}, {.layout = Layout::Transposed}),
         uniform({m, 1}, 0.01, 1, single), uniform({n}, 0.01, 1, single), normal({n}, single)}));
  }
}

CONFORMANCE_SUITE(FusedMap, cases(floats()));

TEST_P(FusedMap, IsOneKernelThatRoundsOnce) {
  const auto fn = [](auto x, auto row, auto column) { return (x * row + 100) - 100 + exp(column); };
  const Formula formula = {[=](const Tensors& in) { return fused_map(fn, in[0], in[1], in[2]); },
                           [=](const Arrays& in) { return fn(in[0], in[1], in[2]); }};
  const Tensors in = {normal({67, 131}), normal({131}), normal({67, 1})};
  EXPECT_EQ(launches([&] { EXPECT_TRUE(values_match(formula, in)); }), 1);
  EXPECT_TRUE(gradients_match(formula, {normal({3, 7}), normal({7}), normal({3, 1})}));
}

TEST_P(FusedMap, GradientsOfSeveralResultsAddUp) {
  const auto fn = [](auto a, auto b) { return std::array{a * b, tanh(a), exp(b)}; };
  const Formula formula = {[=](const Tensors& in) {
                             const auto y = fused_map(fn, in[0], in[1]);
                             return y[0] + y[1];
                           },
                           [=, stored = dtype()](const Arrays& in) {
                             const auto y = fn(in[0], in[1]);
                             return astype(y[0], stored) + astype(y[1], stored);
                           }};
  EXPECT_TRUE(gradients_match(formula, {normal({24}), normal({24})}));
}

/// One step of a random expression, kept inside each op's domain and away from overflow.
template <class T>
T random_step(Inputs& choices, const T& last, const T& other) {
  // Later ops have narrow domains or jumps, and tests of their own.
  constexpr auto kUnaryCount = static_cast<int64_t>(UnaryOp::Expm1);
  constexpr auto kBinaryCount = static_cast<int64_t>(BinaryOp::Atan2);
  const int64_t choice = choices.below(2 * kUnaryCount);
  if (choice < kUnaryCount) {
    const UnaryOp op = all<UnaryOp>()[choice];
    if (op == UnaryOp::Log || op == UnaryOp::Sqrt) return unary(op, last * last + 0.5);
    if (op == UnaryOp::Sign) return unary(op, other) * last;
    return unary(op, op == UnaryOp::Exp ? clip(last, -2.1, 1.1) : last);
  }
  const BinaryOp op = all<BinaryOp>()[choices.below(kBinaryCount)];
  if (is_comparison(op)) return where(binary(op, other, T(0.25)), last, last * -0.5);
  if (op == BinaryOp::Pow) return pow(abs(last) + 0.5, tanh(other));
  return binary(op, last, op == BinaryOp::Divide ? T(other * other + 1) : other);
}

/// About 30 nodes, which depend on every operand.
template <class T>
T random_expression(int seed, std::vector<T> nodes) {
  Inputs choices(DType::Float32, {}, seed);
  T last = nodes[0] * nodes[1] - nodes[2];
  const size_t operands = nodes.size();
  for (int step = 0; step < 10; ++step) {
    nodes.push_back(last);
    last = random_step(choices, last, nodes[choices.below(std::ssize(nodes) - 1)]);
  }
  return last + nodes[operands + choices.below(10)];
}

Epilogue random_epilogue(int seed) {
  return {3,
          {random_expression<Expr>(seed, {Expr::operand(0), Expr::operand(1), Expr::operand(2)})}};
}

/// An operand of a random rank, layout and broadcast for a result of [2, 3, 5].
Tensor random_operand(Inputs& inputs) {
  Shape shape = Shape{2, 3, 5}.range(inputs.below(4), 3);
  for (int64_t& size : shape) size = inputs.below(3) == 0 ? 1 : size;
  return inputs.normal(shape, {.layout = kLayouts[inputs.below(kLayouts.size())]});
}

CONFORMANCE_SUITE(RandomMap, seeded_cases({DType::Float64, DType::Float32}, 16));

TEST_P(RandomMap, MatchesTheHostWithItsGradients) {
  const int seed = variant<int>();
  const Formula formula = {
      [=](const Tensors& in) { return fused_map(random_epilogue(seed), in[0], in[1], in[2]); },
      [=](const Arrays& in) { return random_expression(seed, in); }};
  EXPECT_TRUE(
      gradients_match(formula, {normal({2, 3, 5}), random_operand(*this), random_operand(*this)}))
      << random_epilogue(seed);
}

CONFORMANCE_SUITE(RandomEpilogue, seeded_cases({DType::Float64, DType::Float32}, 5));

TEST_P(RandomEpilogue, IsOneKernelThatMatchesTheHostWithItsGradients) {
  const int seed = 100 + variant<int>();
  const Formula formula = {
      [=](const Tensors& in) {
        return fused_matmul(in[0], in[1], random_epilogue(seed), in[2], in[3]);
      },
      [=](const Arrays& in) {
        return random_expression(seed, Arrays{matmul(in[0], in[1]), in[2], in[3]});
      }};
  const Tensors in = {weight({2, 3, 7}), normal({7, 5}), random_operand(*this),
                      random_operand(*this)};
  EXPECT_EQ(launches([&] { formula.on_tensors(leaves(in)); }), 1);
  EXPECT_TRUE(gradients_match(formula, in)) << random_epilogue(seed);
}

CONFORMANCE_SUITE(FusedFunction, cases());

TEST_P(FusedFunction, CanBeDifferentiatedTwice) {
  EXPECT_TRUE(second_derivatives_match(
      scaled_and_shifted(), {weight({3, 5}), normal({5, 7}), normal({3, 1}), normal({7})}));
}

TEST_P(FusedFunction, ShowsTheCodeThatItGenerates) {
  const std::string source = Epilogue([](const Expr& acc) { return tanh(acc); }).source(device());
  EXPECT_NE(source.find("tanh"), std::string::npos) << source;
}

}  // namespace
}  // namespace tenfuse::test
