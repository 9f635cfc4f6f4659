#include <algorithm>
#include <cmath>

#include "conformance/device_test.hpp"

namespace tenfuse::test {
namespace {

struct Problem {
  Shape shape;
  Shape axes;
};

/// Factors whose products stay in range: all but a few of those that meet are 1 or -1.
Tensor factors(Inputs& inputs, const Problem& problem, const Draw& draw = {}) {
  const Tensor signs = inputs.normal(problem.shape, draw);
  int64_t count = 1;
  for (const int64_t axis : problem.axes) count *= problem.shape[axis];
  const DType dtype = signs.dtype();
  Array values = host(signs);
  for (double& value : values.values) {
    const auto fraction = static_cast<double>(inputs.below(1000)) / 1000;
    const double size = is_floating(dtype) ? 0.5 + fraction : dtype == DType::Bool ? 0 : 3;
    const bool is_rare = inputs.below(2 * count) < (dtype == DType::Bool ? 1 : 8);
    value = std::copysign(is_rare ? size : 1, value);
  }
  return place(values, dtype, signs.device(), draw.layout);
}

void expect_reductions(Inputs& inputs, ReduceOp op, const std::vector<Problem>& problems,
                       const Draw& draw = {}) {
  for (const auto& [shape, axes] : problems) {
    const Tensor x =
        op == ReduceOp::Prod ? factors(inputs, {shape, axes}, draw) : inputs.normal(shape, draw);
    const bool accumulates = op == ReduceOp::Sum || op == ReduceOp::Prod;
    const Tensor y = reduce(op, x, axes);
    EXPECT_EQ(y.dtype(), accumulates && !is_floating(x.dtype()) ? DType::Int64 : x.dtype());
    EXPECT_TRUE(matches(y, reduce(op, host(x), axes))) << shape << " over " << axes;
  }
}

CONFORMANCE_SUITE(Reduce, cases(floats(), all<ReduceOp>()));

TEST_P(Reduce, IsRightAlongRows) {
  expect_reductions(*this, variant<ReduceOp>(),
                    {{{1}, {0}},
                     {{131, 3}, {1}},
                     {{9, 33}, {1}},
                     {{5, 256}, {1}},
                     {{3, 1031}, {1}},
                     {{2, 20'001}, {1}},
                     {{100'003}, {0}}});
}

TEST_P(Reduce, IsRightAlongColumns) {
  expect_reductions(*this, variant<ReduceOp>(),
                    {{{3, 131}, {0}},
                     {{67, 64}, {0}},
                     {{3, 37, 17}, {1}},
                     {{20'001, 3}, {0}},
                     {{1031, 72}, {0}}});
}

TEST_P(Reduce, IsRightOverAnyAxes) {
  expect_reductions(*this, variant<ReduceOp>(),
                    {{{3, 4, 5}, {0, 2}},
                     {{3, 4, 5}, {-1, 1}},
                     {{3, 4, 5}, {0, 1, 2}},
                     {{2, 3, 4, 5}, {1, 3}},
                     {{3, 4}, {}},
                     {{0, 4}, {1}}});
}

TEST_P(Reduce, NanWinsWhereverItIs) {
  const auto op = variant<ReduceOp>();
  for (const int64_t size : {5, 1031, 20'001}) {
    Array values =
        host(op == ReduceOp::Prod ? factors(*this, {{5, size}, {1}}) : normal({5, size}));
    values.values[0] = values.values[size + size / 2] = values.values[3 * size - 1] = kNaN;
    std::fill_n(&values.values[3 * size], size, op == ReduceOp::Min ? kInf : -kInf);
    const Tensor rows = place(values, dtype(), device());
    EXPECT_TRUE(matches(reduce(op, rows, 1), reduce(op, values, {1})));
    const Tensor columns = place(matrix_transpose(values), dtype(), device());
    EXPECT_TRUE(matches(reduce(op, columns, 0), reduce(op, values, {1})));
  }
}

TEST_P(Reduce, GradientMatchesDifferences) {
  const auto op = variant<ReduceOp>();
  EXPECT_TRUE(gradients_match([=](const auto& in) { return reduce(op, in[0], Shape{1}); },
                              {normal({2, 3, 5})}));
}

CONFORMANCE_SUITE(IntegerReduce,
                  cases({DType::Int64, DType::Int32, DType::Int8, DType::UInt8, DType::Bool},
                        all<ReduceOp>().first(4)));

TEST_P(IntegerReduce, IsExact) {
  expect_reductions(*this, variant<ReduceOp>(),
                    {{{9, 3}, {1}}, {{2, 20'001}, {1}}, {{131, 37}, {0}}});
}

CONFORMANCE_SUITE(Fp8Reduce, cases(fp8s(), all<ReduceOp>()));

TEST_P(Fp8Reduce, RoundsOnce) {
  expect_reductions(*this, variant<ReduceOp>(), {{{5, 1031}, {1}}, {{131, 37}, {0}}});
}

CONFORMANCE_SUITE(ReduceLayout, cases({DType::Float32, DType::BFloat16}, kLayouts));

TEST_P(ReduceLayout, GivesTheValuesOfADenseCopy) {
  const Draw draw = {.layout = variant<Layout>()};
  expect_reductions(*this, ReduceOp::Sum,
                    {{{40, 136}, {0}}, {{40, 136}, {1}}, {{40, 136}, {0, 1}}, {{3, 5, 7}, {1}}},
                    draw);
  const Tensor x = normal({40, 136}, draw);
  for (const int64_t axis : {0, 1}) EXPECT_TRUE(equals(argmax(x, axis), argmax(host(x), axis)));
  EXPECT_TRUE(equals(argmax(x), argmax(reshape(host(x), {x.size()}), 0)));
}

CONFORMANCE_SUITE(Mean, cases(floats()));

TEST_P(Mean, AndItsGradientMatch) {
  EXPECT_TRUE(gradients_match(
      [](const auto& in) {
        return mean(in[0], Shape{0, 2}, true);
      },
      {normal({2, 3, 5})}));
}

TEST_P(Mean, AddsUpWiderThanAHalf) {
  EXPECT_TRUE(has_values(sum(ones({4096}, on())), {4096}));
  EXPECT_TRUE(has_values(mean(full({4096}, 1024, on())), {1024}));
  EXPECT_TRUE(has_values(sum(ones({4096, 2}, on()), 0), {4096, 4096}));
}

TEST_P(Mean, OfNothingIsNanAndTheSumIsZero) {
  dirty_memory();
  EXPECT_TRUE(has_values(sum(normal({0, 2}), 0), {0, 0}));
  EXPECT_TRUE(has_values(mean(normal({0, 2}), 0), {kNaN, kNaN}));
}

CONFORMANCE_SUITE(Argmax, cases(every_dtype()));

TEST_P(Argmax, FindsTheFirstOfTheLargest) {
  const Problem problems[] = {{{131, 10}, {1}},   {{5, 1031}, {1}},   {{2, 50'001}, {1}},
                              {{3, 37, 17}, {1}}, {{20'001, 3}, {0}}, {{1}, {0}}};
  for (const auto& [shape, axes] : problems) {
    const Tensor x = normal(shape);
    EXPECT_EQ(argmax(x, axes[0]).dtype(), DType::Int64);
    EXPECT_TRUE(equals(argmax(x, axes[0]), argmax(host(x), axes[0]))) << shape;
  }
  EXPECT_TRUE(has_values(argmax(tensor(std::vector(50'001, 1.0))), {0}));
}

TEST_P(Mean, ArgmaxPrefersTheFirstNan) {
  for (const int64_t size : {9, 1031, 50'001}) {
    std::vector<double> values(size, -kInf);
    EXPECT_TRUE(has_values(argmax(tensor(values)), {0}));
    values[1] = kInf;
    values[size - 4] = values[size - 1] = kNaN;
    EXPECT_EQ(argmax(tensor(values)).item<int64_t>(), size - 4);
  }
}

CONFORMANCE_SUITE(Total, cases());

TEST_P(Total, TwentyMillionOnesHaveTheMeanOne) {
  EXPECT_TRUE(has_values(mean(broadcast_to(ones({20'000'000, 1}, on()), {20'000'000, 3}), 0),
                         {1, 1, 1}, 2e-7));
}

TEST_P(Total, ManyEqualTermsDoNotDrift) {
  const Tensor x = tensor({1'000'000, 2}, std::vector(2'000'000, 0.1));
  EXPECT_TRUE(has_values(mean(x, 0), {0.1, 0.1}, 2e-6));
  EXPECT_TRUE(has_values(mean(x), {0.1}, 2e-6));
}

TEST_P(Total, IntegersAddUpInSixtyFourBits) {
  SKIP_WITHOUT(DType::Int64);
  EXPECT_EQ(sum(full({1031}, INT32_MIN, {DType::Int32, device()})).item<int64_t>(),
            int64_t{INT32_MIN} * 1031);
  constexpr int64_t kBig = int64_t{1} << 60;
  const Tensor x = asarray<int64_t>({kBig, kBig + 1, -kBig}, {.device = device()});
  EXPECT_EQ(sum(x).item<int64_t>(), kBig + 1);
  EXPECT_EQ(max(x).item<int64_t>(), kBig + 1);
  EXPECT_EQ(argmax(x).item<int64_t>(), 1);
}

TEST_P(Total, TiesShareTheGradient) {
  const Tensor x = leaves({tensor({3, 1, 3, 2})})[0];
  EXPECT_TRUE(has_values(grad(max(x), {x})[0], {0.5, 0, 0.5, 0}, 1e-7));
}

}  // namespace
}  // namespace tenfuse::test
