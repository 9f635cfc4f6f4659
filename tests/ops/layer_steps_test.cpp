// The stateless steps, driven as a host framework's tape would drive them.

#include "support/formula.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

class Steps : public testing::Test, public Inputs {
 protected:
  Steps() : Inputs(DType::Float64) {}

  const Tensor x = normal({6, 5});
  const Tensor w = weight({7, 5});
  const Tensor bias = normal({7});
  const Tensor g = normal({6, 7});
};

TEST_F(Steps, LinearKeepsWhatItsBackwardReads) {
  for (const Activation activation : all<Activation>()) {
    for (const Tensor& residual : {Tensor(), normal({6, 7})}) {
      const auto [output, kept] = steps::linear_forward(x, w, bias, activation, residual);
      const bool output_suffices = steps::backward_reads_output(activation) && !residual.defined();
      EXPECT_EQ(kept.defined(), activation != Activation::None && !output_suffices);
      const steps::LinearGradients d =
          steps::linear_backward(g, x, w, kept.defined() ? kept : output, activation, {});
      const Array dz = host(g) * slope(activation, linear(host(x), host(w), host(bias)));
      EXPECT_TRUE(matches(d.x, matmul(dz, host(w)))) << name(activation);
      EXPECT_TRUE(matches(d.weight, matmul(matrix_transpose(dz), host(x))));
      EXPECT_TRUE(matches(d.bias, sum(dz, {0})));
    }
  }
}

TEST_F(Steps, AnUnwantedGradientIsNotComputed) {
  steps::LinearGradients d;
  EXPECT_EQ(launches([&] {
              d = steps::linear_backward(g, x, w, {}, Activation::None,
                                         {.x = false, .bias = false});
            }),
            1);
  EXPECT_FALSE(d.x.defined() || d.bias.defined());
}

TEST_F(Steps, AnEpilogueHasItsDerivedBackward) {
  const Epilogue epilogue(
      [](const Expr& acc, const Expr& scale, const Expr& gain) { return gain * sin(acc * scale); });
  const std::vector<Operand> operands = {bias, 3.0};
  const steps::FusedCall call = {
      epilogue, x, matrix_transpose(w), operands, {true, false, true, false}};
  const Tensors d = steps::fused_backward(call, steps::fused_forward(call), {g});
  const Array acc = linear(host(x), host(w));
  const Array inner = host(g) * 3 * unary(UnaryOp::Cos, acc * host(bias));
  ASSERT_EQ(d.size(), 4);
  EXPECT_TRUE(matches(d[0], matmul(inner * host(bias), host(w))));
  EXPECT_TRUE(matches(d[2], sum(inner * acc, {0})));
  EXPECT_FALSE(d[1].defined() || d[3].defined());
}

TEST_F(Steps, TensorsOfAnotherCallAreRefused) {
  EXPECT_FAILS(ShapeMismatch, steps::linear_backward(x, x, w, {}, Activation::None, {}), "grad");
  EXPECT_FAILS(ShapeMismatch, steps::linear_backward(g, x, w, x, Activation::Gelu, {}), "kept");
  EXPECT_FAILS(InvalidArgument, steps::linear_backward(g, x, w, {}, Activation::Gelu, {}));
}

}  // namespace
}  // namespace tenfuse::test
