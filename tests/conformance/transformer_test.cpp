// The fused loss, RoPE and experts. Python's tests have their options and their edge cases.

#include "conformance/device_test.hpp"

namespace tenfuse::test {
namespace {

CONFORMANCE_SUITE(Transformer, cases());

/// [rows, count], with a 1 at each row's choice. A negative one gives zeros.
Array chosen(const std::vector<double>& choices, int64_t count) {
  std::vector<double> ones(choices.size() * count);
  for (int64_t row = 0; row < std::ssize(choices); ++row) {
    if (choices[row] >= 0) ones[row * count + static_cast<int64_t>(choices[row])] = 1;
  }
  return {{std::ssize(choices), count}, ones};
}

TEST_P(Transformer, TheFusedLossIsThatOfTheLogits) {
  const std::vector<double> classes = {2, -100, 6, 0};
  const Tensor target = tensor(classes, {.dtype = DType::Int64});
  const Formula formula = {
      [&](const Tensors& in) {
        return linear_cross_entropy(in[0], in[1], target, {.bias = in[2], .chunk_rows = 3});
      },
      [&](const Arrays& in) {
        return sum(log_softmax(linear(in[0], in[1], in[2])) * chosen(classes, 7), {0, 1}) / -3.0;
      }};
  EXPECT_TRUE(gradients_match(formula, {normal({4, 5}), weight({7, 5}), normal({7})}));
}

TEST_P(Transformer, RopeTurnsEachPair) {
  const Tensor x = tensor({1, 4}, {1, 2, 3, 4}), cos = tensor({1, 2}, {0, 1});
  const Tensor sin = tensor({1, 2}, {1, 0});
  EXPECT_TRUE(has_values(rotary_embedding(x, cos, sin), {-3, 2, 1, 4}));
  EXPECT_TRUE(has_values(rotary_embedding(x, cos, sin, {.interleaved = true}), {-2, 1, 3, 4}));
}

TEST_P(Transformer, EachRowMeetsItsOwnExpert) {
  const std::vector<double> experts = {0, 2, 2, 0, 2};
  const Tensor ids = tensor({5, 1}, experts, {.dtype = DType::Int64});
  const Formula formula = {
      [&](const Tensors& in) { return moe(in[0], in[1], in[2], in[3], ids, in[4]); },
      [&](const Arrays& in) {
        const auto each = [](const Array& x, const Array& w) {
          return matmul(x, matrix_transpose(w));
        };
        const Array hidden = activate(Activation::Silu, each(in[0], in[1])) * each(in[0], in[2]);
        const Array own = reshape(matrix_transpose(chosen(experts, 3)), {3, 5, 1});
        return sum(each(hidden, in[3]) * own, {0}) * in[4];
      }};
  EXPECT_TRUE(gradients_match(formula, {normal({5, 4}), weight({3, 6, 4}), weight({3, 6, 4}),
                                        weight({3, 4, 6}), normal({5, 1})}));
}

TEST_P(Transformer, RowsPastTheLastGroupAreZeros) {
  const Tensor w = tensor({2, 1, 1}, {2, 3}), ends = tensor({1, 3}, {.dtype = DType::Int32});
  const auto capped = [](const Expr& z) { return masked_fill(z, z > 8, 8); };
  EXPECT_TRUE(
      has_values(grouped_linear(tensor({4, 1}, {1, 2, 3, 4}), w, ends, {}, capped), {2, 6, 8, 0}));
}

}  // namespace
}  // namespace tenfuse::test
