// The built-in epilogues, forward and backward.

#include <algorithm>

#include "conformance/gemms.hpp"

namespace tenfuse::test {
namespace {

CONFORMANCE_SUITE(Linear, cases(floats(), all<Activation>()));

TEST_P(Linear, IsOneKernelThatMatchesItsFormula) {
  const auto activation = variant<Activation>();
  for (const auto& [m, n, k] : {kOdd, kAligned}) {
    const Tensor x = normal({m, k});
    const Tensor w = weight({n, k});
    const Tensor bias = normal({n});
    Tensor y;
    EXPECT_EQ(launches([&] { y = linear(x, w, bias, activation); }), 1);
    EXPECT_EQ(y.dtype(), dtype());
    EXPECT_TRUE(matches(y, linear(host(x), host(w), host(bias), activation)));
  }
}

TEST_P(Linear, GradientsMatchDifferences) {
  const auto activation = variant<Activation>();
  EXPECT_TRUE(
      gradients_match([=](const auto& in) { return linear(in[0], in[1], in[2], activation); },
                      {normal({2, 3, 5}), weight({7, 5}), normal({7})}));
}

/// What backward must give for `activation(a @ b + bias)`.
struct Expected {
  Expected(const Array& grad, const Array& a, const Array& b, const Array& bias,
           Activation activation) {
    const Array z = astype(matmul(a, b) + bias, a.dtype);
    const Array dz = astype(grad * slope(activation, z), a.dtype);
    d_a = matmul(dz, matrix_transpose(b));
    d_b = matmul(matrix_transpose(a), dz);
    d_bias = sum(dz, {0});
  }

  Array d_a;
  Array d_b;
  Array d_bias;
};

CONFORMANCE_SUITE(LayerBackward, cases(floats(), std::array{Activation::Relu, Activation::Gelu}));

TEST_P(LayerBackward, IsOnePassAndTwoGemms) {
  const auto activation = variant<Activation>();
  for (const auto& [m, n, k] : {kOdd, kAligned, Sizes{2056, 40, 24}, Sizes{8, 24, 2056}}) {
    const Tensors in = leaves({normal({m, k}), weight({n, k}), normal({n})});
    const Tensor g = normal({m, n});
    Tensor y;
    EXPECT_EQ(launches([&] { y = linear(in[0], in[1], in[2], activation); }), 1);
    EXPECT_TRUE(matches(y, linear(host(in[0]), host(in[1]), host(in[2]), activation)));
    Tensors gradients;
    EXPECT_EQ(launches([&] { gradients = grad(y, in, g); }), 3);
    const Expected expected(host(g), host(in[0]), matrix_transpose(host(in[1])), host(in[2]),
                            activation);
    EXPECT_TRUE(matches(gradients[0], expected.d_a));
    EXPECT_TRUE(matches(gradients[1], matrix_transpose(expected.d_b)));
    EXPECT_TRUE(matches(gradients[2], expected.d_bias));
  }
}

CONFORMANCE_SUITE(RecomputedBackward, cases({DType::Float32, DType::BFloat16}, all<Activation>()));

TEST_P(RecomputedBackward, MatchesItsFormula) {
  const auto activation = variant<Activation>();
  const auto [m, n, k] = kAligned;
  const Tensor a = weight({m, k});
  const Tensor b = normal({k, n});
  const Tensor bias = normal({n});
  const Tensor g = normal({m, n});
  const auto [d_a, d_b, d_bias] = matmul_bias_activation_bwd(g, a, b, bias, activation);
  const Expected expected(host(g), host(a), host(b), host(bias), activation);
  EXPECT_TRUE(matches(d_a, expected.d_a));
  EXPECT_TRUE(matches(d_b, expected.d_b));
  EXPECT_TRUE(matches(d_bias, expected.d_bias));
}

CONFORMANCE_SUITE(Gemm, cases(floats()));

TEST_P(Gemm, AppliesEveryTermInOneKernel) {
  for (const auto& [m, n, k] : {kOdd, kAligned, Sizes{3, 136, 520}, Sizes{24, 16, 8200}}) {
    const Tensor a = weight({m, k});
    const Tensor b = normal({k, n});
    const GemmOptions options = {.alpha = 0.7,
                                 .beta = -1.3,
                                 .c = normal({m, n}),
                                 .bias = normal({n}),
                                 .activation = Activation::Silu,
                                 .residual = normal({m, n})};
    Tensor y;
    EXPECT_EQ(launches([&] { y = gemm(a, b, options); }), 1);
    const Array z = 0.7 * matmul(host(a), host(b)) - 1.3 * host(options.c) + host(options.bias);
    EXPECT_TRUE(matches(y, activate(Activation::Silu, z) + host(options.residual)));
  }
}

TEST_P(Gemm, EveryTermHasItsGradient) {
  const Formula formula = {[](const Tensors& in) {
                             return gemm(in[0], in[1],
                                         {.alpha = 0.7,
                                          .beta = -1.3,
                                          .c = in[2],
                                          .bias = in[3],
                                          .activation = Activation::Tanh,
                                          .residual = in[4]});
                           },
                           [](const Arrays& in) {
                             return tanh(0.7 * matmul(in[0], in[1]) - 1.3 * in[2] + in[3]) + in[4];
                           }};
  EXPECT_TRUE(gradients_match(formula, {weight({2, 3, 5}), normal({5, 7}), normal({3, 1}),
                                        normal({7}), normal({2, 3, 7})}));
}

TEST_P(Gemm, BiasIsAddedPerColumnOfASquareResult) {
  const Formula formula = {[](const Tensors& in) { return matmul_bias(in[0], in[1], in[2]); },
                           [](const Arrays& in) { return matmul(in[0], in[1]) + in[2]; }};
  for (const Layout layout : {Layout::Dense, Layout::Offset, Layout::Stepped}) {
    EXPECT_TRUE(values_match(
        formula, {weight({72, 24}), normal({24, 72}), normal({72}, {.layout = layout})}))
        << name(layout);
  }
}

TEST_P(Gemm, ResidualIsAddedToEachBatch) {
  const Formula formula = {
      [](const Tensors& in) { return matmul_bias_residual(in[0], in[1], in[2], in[3]); },
      [](const Arrays& in) { return matmul(in[0], in[1]) + in[2] + in[3]; }};
  for (const Shape& shape : {Shape{3, 72, 136}, Shape{72, 136}}) {
    EXPECT_TRUE(values_match(
        formula, {weight({3, 72, 24}), normal({3, 24, 136}), normal({136}), normal(shape)}));
  }
}

TEST_P(Gemm, EmptyInnerDimensionStillAppliesTheEpilogue) {
  const Tensor a = empty({2, 0}, on());
  const Tensor b = empty({0, 2}, on());
  dirty_memory();
  EXPECT_TRUE(
      has_values(matmul_bias_activation(a, b, tensor({-1, 3}), Activation::Relu), {0, 3, 0, 3}));
  EXPECT_TRUE(has_values(gemm(a, b, {.beta = 2, .c = tensor({2, 2}, {1, 2, 3, 4})}), {2, 4, 6, 8}));
}

TEST_P(Gemm, ZeroBetaNeverReadsC) {
  const Tensor a = normal({9, 5});
  const Tensor b = normal({5, 7});
  EXPECT_TRUE(matches(gemm(a, b, {.beta = 0, .c = tensor({9, 7}, std::vector(63, kNaN))}),
                      matmul(host(a), host(b))));
}

TEST_P(Gemm, ASharedOperandsGradientsAreSummedOverTheBatch) {
  const Tensor a = weight({5, 7, 9});
  const Tensor b = normal({9, 4});
  const Tensor bias = normal({4});
  const Tensor g = normal({5, 7, 4});
  const auto [d_a, d_b, d_bias] = matmul_bias_activation_bwd(g, a, b, bias, Activation::Gelu);
  const Expected expected(reshape(host(g), {35, 4}), reshape(host(a), {35, 9}), host(b), host(bias),
                          Activation::Gelu);
  EXPECT_TRUE(matches(d_a, reshape(expected.d_a, {5, 7, 9})));
  EXPECT_TRUE(matches(d_b, expected.d_b));
  EXPECT_TRUE(matches(d_bias, expected.d_bias));
}

TEST_P(Gemm, WritesOnlyTheWindowThatItIsGiven) {
  for (const auto& [m, n, k] : {kOdd, kAligned}) {
    const Tensor a = normal({m, k}, {.pitch = Pitch::Aligned});
    const Tensor b = normal({k, n}, {.pitch = Pitch::Aligned});
    const Tensor canvas = normal({m + 2, 272});
    const Array before = host(canvas);
    const Tensor window = slice(slice(canvas, 0, 1, m + 1), 1, 16, 16 + n);
    gemm(a, b, {.out = window});
    EXPECT_TRUE(matches(window, matmul(host(a), host(b))));
    Array after = host(canvas);
    for (int64_t row = 1; row <= m; ++row) {
      std::copy_n(&before.values[row * 272 + 16], n, &after.values[row * 272 + 16]);
    }
    EXPECT_TRUE(after.values == before.values);
  }
}

TEST_P(Gemm, OutMayBeCOrTheResidual) {
  for (const auto& [m, n, k] : {Sizes{37, 67, 1031}, kAligned}) {
    const Tensor a = weight({m, k});
    const Tensor b = normal({k, n});
    const Array product = matmul(host(a), host(b));
    const Tensor out = normal({m, n});
    Array before = host(out);
    gemm(a, b, {.beta = 2, .c = out, .out = out});
    EXPECT_TRUE(matches(out, product + 2 * before));
    before = host(out);
    gemm(a, b, {.residual = out, .out = out});
    EXPECT_TRUE(matches(out, product + before));
  }
}

TEST_P(Gemm, OutMayOverlapAnOperand) {
  const Tensor a = weight({136, 136});
  const Tensor b = normal({136, 136});
  for (const Tensor& out : {a, b}) {
    const Array expected = matmul(host(a), host(b));
    gemm(a, b, {.out = out});
    EXPECT_TRUE(matches(out, expected));
  }
}

CONFORMANCE_SUITE(EpilogueLayout, cases({DType::Float32, DType::BFloat16}, kLayouts));

TEST_P(EpilogueLayout, AResidualAndOutMayHaveAnyStrides) {
  const Draw draw = {.layout = variant<Layout>()};
  const auto [m, n, k] = kAligned;
  const Tensor a = weight({m, k});
  const Tensor b = normal({k, n});
  const Tensor residual = normal({m, n}, draw);
  const Tensor out = draw.layout == Layout::Broadcast ? normal({m, n}) : normal({m, n}, draw);
  gemm(a, b, {.residual = residual, .out = out});
  EXPECT_TRUE(matches(out, matmul(host(a), host(b)) + host(residual)));
}

CONFORMANCE_SUITE(HalfGemm, cases({DType::Float16, DType::BFloat16}));

TEST_P(HalfGemm, TheEpilogueSeesTheUnroundedAccumulator) {
  const auto [m, n, k] = kAligned;
  const Tensor x = normal({m, k});
  const Tensor w = normal({n, k});
  const Tensor bias = normal({n}, {.dtype = DType::Float32});
  const Tensor y = gemm(x, matrix_transpose(w), {.bias = bias, .out_dtype = DType::Float32});
  EXPECT_EQ(y.dtype(), DType::Float32);
  EXPECT_TRUE(matches(y, linear(host(x), host(w), host(bias))));
}

CONFORMANCE_SUITE(QuantizedGemm, cases({DType::Int8, DType::UInt8}));

TEST_P(QuantizedGemm, TakesBiasReluAndResidualExactly) {
  for (const auto& [m, n, k] : {kOdd, Sizes{136, 208, 80}}) {
    const Tensor x = normal({m, k});
    const Tensor w = normal({n, k});
    const Tensor bias = uniform({n}, -3e7, 3e7, {.dtype = DType::Int32});
    const Tensor residual = normal({m, n}, {.dtype = DType::Int32});
    const Tensor y = linear(x, w, bias, Activation::Relu, residual);
    EXPECT_EQ(y.dtype(), DType::Int32);
    EXPECT_TRUE(equals(y, linear(host(x), host(w), host(bias), Activation::Relu, host(residual))));
  }
}

TEST_P(QuantizedGemm, TakesAnyActivationIntoAFloatingDType) {
  const Tensor a = normal({40, 32});
  const Tensor b = normal({32, 48}, {.layout = Layout::Transposed});
  const Tensor y =
      gemm(a, b, {.alpha = 1e-5, .activation = Activation::Gelu, .out_dtype = DType::Float32});
  const Array product = astype(matmul(host(a), host(b)), DType::Float32);
  EXPECT_TRUE(matches(y, activate(Activation::Gelu, 1e-5 * product)));
}

CONFORMANCE_SUITE(GemmSecondDerivative, cases({DType::Float64, DType::Float32}));

TEST_P(GemmSecondDerivative, MatchesDifferences) {
  for (const Activation activation : {Activation::Gelu, Activation::Tanh}) {
    const Formula layer = [=](const auto& in) { return linear(in[0], in[1], in[2], activation); };
    EXPECT_TRUE(second_derivatives_match(layer, {normal({3, 5}), weight({7, 5}), normal({7})}))
        << name(activation);
  }
}

}  // namespace
}  // namespace tenfuse::test
