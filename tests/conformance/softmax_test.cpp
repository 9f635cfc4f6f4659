#include <algorithm>
#include <cmath>

#include "conformance/device_test.hpp"

namespace tenfuse::test {
namespace {

/// Both forms, forward and backward.
void expect_softmax(const Tensor& x, const Tensor& g, int64_t axis) {
  SCOPED_TRACE(testing::Message() << x.shape() << " along " << axis);
  const Tensor leaf = leaves({x})[0];
  Tensor y;
  EXPECT_EQ(launches([&] { y = softmax(x, axis); }), 1);
  EXPECT_TRUE(matches(y, softmax(host(x), axis)));
  Tensor dx;
  EXPECT_EQ(launches([&] { dx = softmax_bwd(g, y, axis); }), 1);
  EXPECT_TRUE(matches(dx, softmax_bwd(host(g), host(y), axis)));

  y = log_softmax(leaf, axis);
  EXPECT_TRUE(matches(y, log_softmax(host(x), axis)));
  EXPECT_TRUE(matches(grad(y, {leaf}, g)[0], host(g) - exp(host(y)) * sum(host(g), {axis}, true)));
}

void expect_softmax(Inputs& inputs, const std::vector<Shape>& shapes, int64_t axis = -1) {
  for (const Shape& shape : shapes) {
    expect_softmax(inputs.normal(shape, {.scale = 3}), inputs.normal(shape), axis);
  }
}

CONFORMANCE_SUITE(Softmax, cases(floats()));

TEST_P(Softmax, IsRightOnShortRows) {
  expect_softmax(*this, {{5, 1}, {131, 2}, {67, 10}, {19, 16}, {19, 17}, {1, 31}, {9, 33}});
}

TEST_P(Softmax, IsRightOnMiddlingRows) {
  expect_softmax(*this, {{9, 64}, {9, 127}, {9, 128}, {5, 264}, {3, 1024}, {3, 1031}});
}

TEST_P(Softmax, IsRightOnLongRows) { expect_softmax(*this, {{2, 4096}, {2, 4099}, {1, 16392}}); }

TEST_P(Softmax, IsRightOnAVocabulary) { expect_softmax(*this, {{2, 50257}}); }

TEST_P(Softmax, IsRightAlongInnerAxes) {
  expect_softmax(*this, {{3, 5, 7}, {2, 37, 67}, {2, 9, 128}, {1, 1031, 3}}, 1);
  expect_softmax(*this, {{7, 3, 5}}, 0);
}

TEST_P(Softmax, IsStableFarFromZero) {
  const Tensor x = tensor({3, 2}, {60000, 60000, -60000, -60000, 1000, -1000});
  EXPECT_TRUE(matches(softmax(x), Array({3, 2}, {0.5, 0.5, 0.5, 0.5, 1, 0})));
  EXPECT_TRUE(matches(log_softmax(x), log_softmax(host(x))));
}

TEST_P(Softmax, MaskedEntriesGetNothing) {
  for (const int64_t size : {10, 4096, 50257}) {
    std::vector<double> values(size, -kInf);
    values.back() = 0;
    const Tensor x = tensor(values);
    EXPECT_TRUE(matches(log_softmax(x), log_softmax(host(x))));
    EXPECT_TRUE(matches(softmax(x), exp(host(x))));
  }
}

TEST_P(Softmax, ARowWithNoFiniteMaximumIsNanAlone) {
  for (const int64_t size : {10, 1031}) {
    Array values = host(normal({5, size}));
    std::fill_n(&values.values[size], size, -kInf);
    values.values[3 * size - 1] = kNaN;
    values.values[3 * size] = kInf;
    const Tensor x = place(values, dtype(), device());
    EXPECT_TRUE(matches(softmax(x), softmax(host(x))));
    const Tensor columns = place(matrix_transpose(values), dtype(), device());
    EXPECT_TRUE(matches(softmax(columns, 0), softmax(host(columns), 0)));
  }
}

TEST_P(Softmax, GradientsMatchDifferences) {
  for (const int64_t axis : {-1, 1}) {
    const Tensors in = {normal({2, 3, 5})};
    EXPECT_TRUE(gradients_match([=](const auto& in) { return softmax(in[0], axis); }, in));
    EXPECT_TRUE(gradients_match([=](const auto& in) { return log_softmax(in[0], axis); }, in));
  }
}

TEST_P(Softmax, TakesEmptyTensors) {
  EXPECT_EQ(softmax(normal({0, 3})).shape(), (Shape{0, 3}));
  EXPECT_EQ(log_softmax(normal({3, 0})).shape(), (Shape{3, 0}));
}

/// The loss of each row of `logits`.
Array losses(const Array& logits, const Array& target) {
  Array chosen(logits.shape, DType::Bool);
  for (int64_t row = 0; row < target.size(); ++row) {
    chosen.values[row * logits.shape[1] + static_cast<int64_t>(target.values[row])] = 1;
  }
  return -sum(where(chosen, astype(log_softmax(logits), logits.dtype), 0), {1});
}

TEST_P(Softmax, CrossEntropyAndItsGradientMatch) {
  const Formula formula = {[](const Tensors& in) { return cross_entropy(in[0], in[1]); },
                           [](const Arrays& in) { return mean(losses(in[0], in[1]), {0}); }};
  const Draw classes = {.dtype = DType::Int64};
  EXPECT_TRUE(gradients_match(formula, {normal({6, 10}), uniform({6}, 0, 10, classes)}));
  EXPECT_TRUE(
      values_match(formula, {normal({5000, 10}, {.scale = 20}), uniform({5000}, 0, 10, classes)}));
}

CONFORMANCE_SUITE(SoftmaxLayout, cases({DType::Float32, DType::BFloat16}, kLayouts));

TEST_P(SoftmaxLayout, GivesTheValuesOfADenseCopy) {
  const Draw draw = {.layout = variant<Layout>()};
  for (const int64_t axis : {0, 1})
    expect_softmax(normal({24, 136}, draw), normal({24, 136}, draw), axis);
}

CONFORMANCE_SUITE(LongSoftmax, cases({DType::Float32, DType::BFloat16}));

TEST_P(LongSoftmax, IsRightOnARowThatFitsNoCache) {
  expect_softmax(*this, {{1, 131072}, {1, 270'001}});
}

TEST_P(LongSoftmax, IsRightOnManyRows) { expect_softmax(*this, {{70'001, 2}}); }

CONFORMANCE_SUITE(Loss, cases());

TEST_P(Loss, SoftmaxBackwardHasItsKnownValues) {
  EXPECT_TRUE(has_values(softmax_bwd(tensor({1, 0, 0}), softmax(tensor({1, 2, 3}))),
                         {0.0819251, -0.0220330, -0.0598920}, 2e-7));
}

TEST_P(Loss, SoftmaxCanBeDifferentiatedTwice) {
  const Tensors in = {normal({3, 5})};
  EXPECT_TRUE(second_derivatives_match([](const auto& in) { return softmax(in[0]); }, in));
  EXPECT_TRUE(second_derivatives_match([](const auto& in) { return log_softmax(in[0]); }, in));
}

TEST_P(Loss, CrossEntropyReducesAsAsked) {
  const Tensor logits = normal({6, 10});
  const Tensor target = uniform({6}, 0, 10, {.dtype = DType::Int32});
  const Array each = losses(host(logits), host(target));
  EXPECT_TRUE(matches(cross_entropy(logits, target, Reduction::None), each));
  EXPECT_TRUE(matches(cross_entropy(logits, target, Reduction::Sum), sum(each, {0})));
}

TEST_P(Loss, CrossEntropyIgnoresMaskedClassesAndSurvivesLargeLogits) {
  const Tensor logits = leaves({tensor({2, 3}, {0, -kInf, 0, 100, 0, 0})})[0];
  const Tensor loss =
      cross_entropy(logits, tensor({0, 1}, {.dtype = DType::Int64}), Reduction::None);
  EXPECT_TRUE(has_values(loss, {std::log(2.0), 100}, 1e-5));
  EXPECT_TRUE(has_values(grad(sum(loss), {logits})[0], {-0.5, 0, 0.5, 1, -1, 0}, 1e-5));
}

TEST_P(Loss, ABadClassIsReported) {
  const Tensor target = tensor({0, 10}, {.dtype = DType::Int64});
  EXPECT_FAILS(IndexOutOfRange, cross_entropy(normal({2, 10}), target).item(), "cross_entropy");
}

}  // namespace
}  // namespace tenfuse::test
