#include "conformance/gemms.hpp"

namespace tenfuse::test {
namespace {

Array stored(const Array& x) { return astype(x, x.dtype); }
Array transposed_matmul(const Array& a, const Array& b) { return matmul(matrix_transpose(a), b); }

/// Of x, w1, b1, w2, b2 and a residual.
Formula mlp_formula(Activation activation, bool recompute) {
  return {[=](const Tensors& in) {
            return mlp(in[0], in[1], in[2], in[3], in[4], activation, in[5], recompute);
          },
          [=](const Arrays& in) {
            return linear(stored(linear(in[0], in[1], in[2], activation)), in[3], in[4]) + in[5];
          }};
}

/// Of x, w_gate, w_up, w_down and a residual.
Formula gated_formula(Activation activation, bool recompute) {
  return {[=](const Tensors& in) {
            return gated_mlp(in[0], in[1], in[2], in[3], activation, in[4], recompute);
          },
          [=](const Arrays& in) {
            const Array gate = activate(activation, stored(linear(in[0], in[1])));
            return linear(stored(gate * stored(linear(in[0], in[2]))), in[3]) + in[4];
          }};
}

Tensors mlp_inputs(Inputs& inputs, Sizes sizes) {
  const auto [m, n, k] = sizes;
  return {inputs.normal({m, k}), inputs.weight({n, k}), inputs.normal({n}),
          inputs.weight({k, n}), inputs.normal({k}),    inputs.normal({m, k})};
}

Tensors gated_inputs(Inputs& inputs, Sizes sizes) {
  const auto [m, n, k] = sizes;
  return {inputs.normal({m, k}), inputs.weight({n, k}), inputs.weight({n, k}),
          inputs.weight({k, n}), inputs.normal({m, k})};
}

constexpr Sizes kSmall = {3, 7, 5};

CONFORMANCE_SUITE(MlpActivation, cases({DType::Float32}, all<Activation>()));

TEST_P(MlpActivation, GradientsMatchDifferences) {
  for (const bool recompute : {false, true}) {
    EXPECT_TRUE(
        gradients_match(mlp_formula(variant<Activation>(), recompute), mlp_inputs(*this, kSmall)));
  }
}

TEST_P(MlpActivation, GatedGradientsMatchDifferences) {
  for (const bool recompute : {false, true}) {
    EXPECT_TRUE(gradients_match(gated_formula(variant<Activation>(), recompute),
                                gated_inputs(*this, kSmall)));
  }
}

/// Values, gradients and launch counts, against the formulas.
void expect_mlp(Inputs& inputs, Sizes sizes) {
  SCOPED_TRACE(sizes);
  const Formula formula = mlp_formula(Activation::Gelu, false);
  const Tensors in = leaves(mlp_inputs(inputs, sizes));
  const Tensor g = inputs.normal({sizes.m, sizes.k});
  Tensor y;
  Tensors gradients;
  EXPECT_EQ(launches([&] { y = formula.on_tensors(in); }), 2);
  EXPECT_EQ(launches([&] { gradients = grad(y, {in.begin(), in.end() - 1}, g); }), 5);

  const Array x = host(in[0]);
  const Array z = linear(x, host(in[1]), host(in[2]));
  const Array hidden = stored(activate(Activation::Gelu, z));
  const Array dz = stored(matmul(host(g), host(in[3])) * slope(Activation::Gelu, stored(z)));
  EXPECT_TRUE(matches(y, linear(hidden, host(in[3]), host(in[4])) + host(in[5])));
  EXPECT_TRUE(matches(gradients[0], matmul(dz, host(in[1]))));
  EXPECT_TRUE(matches(gradients[1], transposed_matmul(dz, x)));
  EXPECT_TRUE(matches(gradients[2], sum(dz, {0})));
  EXPECT_TRUE(matches(gradients[3], transposed_matmul(host(g), hidden)));
  EXPECT_TRUE(matches(gradients[4], sum(host(g), {0})));
}

CONFORMANCE_SUITE(TallMlp, cases({DType::BFloat16}));

// Each processor of a GPU gets several tiles in turn, with operands, two outputs and a sum.
TEST_P(TallMlp, IsRightInEveryTile) { expect_mlp(*this, {60'008, 16, 8}); }

CONFORMANCE_SUITE(Mlp, cases(floats()));

TEST_P(Mlp, IsTwoKernelsForwardAndFourGemmsAndASumBackward) {
  for (const Sizes sizes : {kOdd, kAligned, Sizes{1032, 40, 24}, Sizes{8, 24, 2056}})
    expect_mlp(*this, sizes);
}

TEST_P(Mlp, GatedIsGemmsAloneBothWays) {
  const Formula formula = gated_formula(Activation::Silu, false);
  for (const Sizes sizes : {kOdd, kAligned}) {
    const Tensors in = leaves(gated_inputs(*this, sizes));
    const Tensor g = normal({sizes.m, sizes.k});
    Tensor y;
    Tensors gradients;
    EXPECT_EQ(launches([&] { y = formula.on_tensors(in); }), 3);
    EXPECT_EQ(launches([&] { gradients = grad(y, {in.begin(), in.end() - 1}, g); }), 6);

    const Array x = host(in[0]);
    const Array gate = stored(linear(x, host(in[1])));
    const Array up = stored(linear(x, host(in[2])));
    const Array hidden = stored(activate(Activation::Silu, gate) * up);
    const Array d_hidden = matmul(host(g), host(in[3]));
    const Array d_gate = stored(d_hidden * up * slope(Activation::Silu, gate));
    const Array d_up = stored(d_hidden * activate(Activation::Silu, gate));
    EXPECT_TRUE(matches(y, linear(hidden, host(in[3])) + host(in[4])));
    EXPECT_TRUE(matches(gradients[0],
                        stored(matmul(d_gate, host(in[1]))) + stored(matmul(d_up, host(in[2])))));
    EXPECT_TRUE(matches(gradients[1], transposed_matmul(d_gate, x)));
    EXPECT_TRUE(matches(gradients[2], transposed_matmul(d_up, x)));
    EXPECT_TRUE(matches(gradients[3], transposed_matmul(host(g), hidden)));
  }
}

CONFORMANCE_SUITE(MlpGraph, cases());

TEST_P(MlpGraph, RecomputeKeepsNothingOfTheHiddenSize) {
  const Sizes sizes = {64, 512, 8};
  const auto bytes_kept = [](const Formula& formula, const Tensors& inputs) {
    const int64_t before = stats().live_bytes;
    const Tensor y = formula.on_tensors(leaves(inputs));
    return stats().live_bytes - before;
  };
  const int64_t hidden = sizes.m * sizes.n * 4;
  EXPECT_EQ(bytes_kept(mlp_formula(Activation::Gelu, true), mlp_inputs(*this, sizes)) / hidden, 0);
  EXPECT_EQ(bytes_kept(mlp_formula(Activation::Relu, false), mlp_inputs(*this, sizes)) / hidden, 1);
  EXPECT_EQ(bytes_kept(mlp_formula(Activation::Gelu, false), mlp_inputs(*this, sizes)) / hidden, 2);
  EXPECT_EQ(bytes_kept(gated_formula(Activation::Silu, true), gated_inputs(*this, sizes)) / hidden,
            0);
  EXPECT_EQ(bytes_kept(gated_formula(Activation::Silu, false), gated_inputs(*this, sizes)) / hidden,
            2);
}

TEST_P(MlpGraph, TakesBatchesNoBiasesAndItsInputAsTheResidual) {
  const Formula formula = {
      [](const Tensors& in) { return mlp(in[0], in[1], {}, in[2], {}, Activation::Gelu, in[0]); },
      [](const Arrays& in) {
        return linear(linear(in[0], in[1], {}, Activation::Gelu), in[2]) + in[0];
      }};
  EXPECT_TRUE(gradients_match(formula, {normal({2, 3, 5}), weight({7, 5}), weight({5, 7})}));
}

TEST_P(MlpGraph, CanBeDifferentiatedTwice) {
  EXPECT_TRUE(
      second_derivatives_match(mlp_formula(Activation::Gelu, false), mlp_inputs(*this, kSmall)));
}

TEST_P(MlpGraph, GatedCanBeDifferentiatedTwice) {
  EXPECT_TRUE(second_derivatives_match(gated_formula(Activation::Silu, false),
                                       gated_inputs(*this, kSmall)));
}

}  // namespace
}  // namespace tenfuse::test
