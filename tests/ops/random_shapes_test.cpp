// Seeded shapes, layouts and sets of wanted gradients, for the routes that no example takes.

#include <algorithm>

#include "support/formula.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

class RandomShapes : public testing::Test, public Inputs {
 protected:
  RandomShapes() : Inputs(DType::Float64) {}

  /// Mostly 2 or 3, often 1, now and then 0.
  int64_t size() { return below(16) == 0 ? 0 : 1 + below(3); }

  Shape shape(int64_t rank) {
    Shape result = Shape::filled(rank, 0);
    for (int64_t& each : result) each = size();
    return result;
  }

  /// One that broadcasts to `target`.
  Shape shape_within(const Shape& target) {
    Shape result = target.range(below(target.size() + 1), target.size());
    for (int64_t& each : result) each = below(3) == 0 ? 1 : each;
    return result;
  }

  Tensor input(const Shape& shape) {
    return normal(shape, {.layout = kLayouts[below(kLayouts.size())],
                          .pitch = below(2) == 0 ? Pitch::Tight : Pitch::Odd});
  }

  /// `batch` with a matrix's axes after it, or sometimes a vector of `k`.
  Tensor gemm_operand(const Shape& batch, int64_t rows, int64_t columns, int64_t k) {
    if (below(5) == 0) return input({k});
    Shape whole = shape_within(batch);
    whole.push_back(rows);
    whole.push_back(columns);
    return input(whole);
  }

  static std::string describe(const Tensors& inputs) {
    testing::Message text;
    for (const Tensor& x : inputs) text << x.shape() << " by " << x.strides() << "; ";
    return text.GetString();
  }
};

TEST_F(RandomShapes, GemmsWithEpiloguesHaveBothOrdersOfGradient) {
  const auto fn = [](auto acc, auto scale, auto shift) {
    return tanh(acc * scale + shift) * shift;
  };
  const Formula formula = {
      [=](const Tensors& in) { return fused_matmul(in[0], in[1], fn, in[2], in[3]); },
      [=](const Arrays& in) { return fn(matmul(in[0], in[1]), in[2], in[3]); }};
  for (int round = 0; round < 200; ++round) {
    const Shape batch = shape(below(3));
    const int64_t k = size();
    Tensors in = {gemm_operand(batch, size(), k, k), gemm_operand(batch, k, size(), k)};
    const Shape result = matmul(host(in[0]), host(in[1])).shape;
    in.insert(in.end(), {input(shape_within(result)), input(shape_within(result))});
    ASSERT_TRUE(gradients_match(formula, in)) << describe(in);
    ASSERT_TRUE(second_derivatives_match(formula, in)) << describe(in);
  }
}

TEST_F(RandomShapes, MapsHaveBothOrdersOfGradient) {
  const Formula formula = [](const auto& in) { return (in[0] + in[1]) * in[2]; };
  for (int round = 0; round < 200; ++round) {
    const Shape whole = shape(below(5));
    const Tensors in = {input(shape_within(whole)), input(shape_within(whole)),
                        input(shape_within(whole))};
    ASSERT_TRUE(gradients_match(formula, in)) << describe(in);
    ASSERT_TRUE(second_derivatives_match(formula, in)) << describe(in);
  }
}

TEST_F(RandomShapes, ReductionsHaveTheirGradients) {
  for (int round = 0; round < 300; ++round) {
    const Tensors in = {input(shape(below(6)))};
    Shape axes;
    for (int64_t axis = 0; axis < in[0].ndim(); ++axis) {
      if (below(2) == 0) axes.push_back(axis);
    }
    // Differences cannot share a gradient among the many ties of a broadcast input.
    const bool only_sums = in[0].size() == 0 || std::ranges::count(in[0].strides(), 0) > 0;
    const ReduceOp op = only_sums ? ReduceOp::Sum : all<ReduceOp>()[below(3)];
    const bool keepdims = below(2) == 0;
    ASSERT_TRUE(
        gradients_match([&](const auto& x) { return reduce(op, x[0], axes, keepdims); }, in))
        << name(op) << " over " << axes << " of " << describe(in);
  }
}

/// Each input's gradient is the same whichever others are tracked, although forward then keeps
/// other tensors and backward runs other kernels.
void expect_independent_gradients(const Formula& formula, const Tensors& inputs) {
  ASSERT_TRUE(gradients_match(formula, inputs));
  const Tensors all_tracked = leaves(inputs);
  sum(formula.on_tensors(all_tracked)).backward();
  for (size_t set = 1; set < size_t{1} << inputs.size(); ++set) {
    const Tensors in = leaves(inputs);
    for (size_t i = 0; i < in.size(); ++i) in[i].set_requires_grad((set >> i & 1) != 0);
    sum(formula.on_tensors(in)).backward();
    for (size_t i = 0; i < in.size(); ++i) {
      if (!in[i].requires_grad()) continue;
      ASSERT_TRUE(has_values(in[i].grad(), host(all_tracked[i].grad()).values, 1e-12))
          << "input " << i << " of set " << set;
    }
  }
}

TEST_F(RandomShapes, AnySetOfAnEpiloguesInputsMayBeTracked) {
  const auto fn = [](auto acc, auto a, auto b) {
    return std::array{relu(acc * a) + b, sigmoid(acc) * b, a * b};
  };
  const auto total = [](const auto& y) { return y[0] * y[1] + y[2]; };
  expect_independent_gradients(
      {[=](const Tensors& in) { return total(fused_matmul(in[0], in[1], fn, in[2], in[3])); },
       [=](const Arrays& in) { return total(fn(matmul(in[0], in[1]), in[2], in[3])); }},
      {normal({3, 5}), normal({5, 4}), normal({4}), normal({3, 1})});
}

TEST_F(RandomShapes, AnySetOfAnMlpsInputsMayBeTrackedWithAnyNumberOfRows) {
  for (const Shape& rows : {Shape{3}, Shape{0, 3}, Shape{2, 1, 3}}) {
    expect_independent_gradients(
        {[](const Tensors& in) {
           return mlp(in[0], in[1], in[2], in[3], in[4], Activation::Silu, in[5]);
         },
         [](const Arrays& in) {
           return linear(linear(in[0], in[1], in[2], Activation::Silu), in[3], in[4]) + in[5];
         }},
        {input(rows), input({4, 3}), input({4}), input({2, 4}), input({2}), input({2})});
    expect_independent_gradients(
        {[](const Tensors& in) { return gated_mlp(in[0], in[1], in[2], in[3], Activation::Tanh); },
         [](const Arrays& in) {
           return linear(tanh(linear(in[0], in[1])) * linear(in[0], in[2]), in[3]);
         }},
        {input(rows), input({4, 3}), input({4, 3}), input({2, 4})});
  }
}

TEST_F(RandomShapes, EightOperandsAndFourResultsHaveSecondDerivatives) {
  const auto fn = [](auto acc, auto a, auto b, auto c, auto d, auto e, auto f, auto g, auto h) {
    return std::array{tanh(acc * a * b), tanh(acc * c * d), tanh(acc * e * f), tanh(acc * g * h)};
  };
  const auto total = [](const auto& y) { return y[0] * y[1] + y[2] * y[3]; };
  const Formula formula = {
      [=](const Tensors& x) {
        return total(fused_matmul(x[0], x[1], fn, x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9]));
      },
      [=](const Arrays& x) {
        return total(fn(matmul(x[0], x[1]), x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9]));
      }};
  Tensors in = {weight({2, 2}), normal({2, 2})};
  while (in.size() < 10) in.push_back(input(shape_within({2, 2})));
  EXPECT_TRUE(gradients_match(formula, in));
  EXPECT_TRUE(second_derivatives_match(formula, in));
}

}  // namespace
}  // namespace tenfuse::test
