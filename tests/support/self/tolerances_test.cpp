// The derived tolerances must be tight enough to catch the usual faults of a kernel.

#include "support/formula.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

constexpr std::array kFloats = {DType::Float64, DType::Float32, DType::Float16, DType::BFloat16};

TEST(Tolerances, CatchOneMissingTermOfALongGemm) {
  for (const DType dtype : {DType::Float32, DType::BFloat16, DType::Float8E4M3FN}) {
    Inputs inputs(dtype);
    const Tensor x = inputs.normal({24, 1032});
    const Tensor w = inputs.normal({40, 1032});
    const Array expected = linear(host(x), host(w));
    EXPECT_TRUE(matches(linear(x, w), expected));
    EXPECT_FALSE(matches(linear(slice(x, 1, 1, {}), slice(w, 1, 1, {})), expected)) << dtype;
  }
}

TEST(Tolerances, CatchOperandsOfTooFewBits) {
  for (const auto& [dtype, narrower] :
       {std::pair(DType::Float32, DType::Float16), std::pair(DType::Float64, DType::Float32)}) {
    const Tensor x = Inputs(dtype).normal({24, 264});
    const Tensor rounded = x.astype(narrower).astype(dtype);
    EXPECT_FALSE(matches(linear(rounded, rounded), linear(host(x), host(x)))) << dtype;
  }
}

TEST(Tolerances, CatchAHalfThatIsRoundedBeforeItsEpilogue) {
  Inputs inputs(DType::BFloat16);
  const Tensor x = inputs.normal({24, 72});
  const Tensor bias = inputs.normal({24});
  EXPECT_FALSE(matches(linear(x, x) + bias, linear(host(x), host(x), host(bias))));
}

TEST(Tolerances, TellTheTwoGelusApart) {
  for (const DType dtype : {DType::Float64, DType::Float32, DType::Float16}) {
    const Tensor x = Inputs(dtype).normal({1031});
    EXPECT_FALSE(matches(gelu_tanh(x), activate(Activation::Gelu, host(x)))) << dtype;
  }
}

TEST(Tolerances, CatchAGradientThatIsATenthOff) {
  const Formula wrong = {[](const Tensors& in) {
                           const Tensor y = tanh(in[0]);
                           return y + (y - y.detach()) * 0.1;
                         },
                         [](const Arrays& in) { return tanh(in[0]); }};
  for (const DType dtype : kFloats) {
    const Tensors in = {Inputs(dtype).normal({24})};
    EXPECT_TRUE(values_match(wrong, in));
    EXPECT_FALSE(gradients_match(wrong, in)) << dtype;
  }
}

TEST(Tolerances, CatchAMissingSecondDerivative) {
  // The tangent of exp has its value and its slope, and no curvature.
  const Formula tangent = {
      [](const Tensors& in) { return exp(in[0].detach()) * (in[0] - in[0].detach() + 1); },
      [](const Arrays& in) { return exp(in[0]); }};
  const Tensors in = {Inputs(DType::Float64).normal({5})};
  EXPECT_TRUE(gradients_match(tangent, in));
  EXPECT_FALSE(second_derivatives_match(tangent, in));
}

TEST(Tolerances, NeverCoverNanInfinityOrAnotherShape) {
  const Inputs inputs(DType::Float16);
  EXPECT_FALSE(matches(inputs.tensor({kNaN}), Array({1}, {1})));
  EXPECT_FALSE(matches(inputs.tensor({1}), Array({1}, {kNaN})));
  EXPECT_FALSE(matches(inputs.tensor({kInf}), Array({1}, {65000})));
  EXPECT_FALSE(matches(inputs.tensor({65504}), Array({1}, {kInf})));
  EXPECT_FALSE(matches(inputs.tensor({1}), Array({1, 1}, {1})));
}

}  // namespace
}  // namespace tenfuse::test
