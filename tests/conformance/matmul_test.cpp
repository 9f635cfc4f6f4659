// The bare matmul: shapes, layouts and dtypes.

#include "conformance/gemms.hpp"

namespace tenfuse::test {
namespace {

DType result_of(DType dtype) {
  if (itemsize(dtype) > 1) return dtype;
  return is_floating(dtype) ? DType::BFloat16 : DType::Int32;
}

AssertionResult matmul_matches(const Tensor& a, const Tensor& b) {
  Tensor y;
  const int64_t count = launches([&] { y = matmul(a, b); });
  AssertionResult result = matches(y, matmul(host(a), host(b)));
  if (result && (count > 1 || y.dtype() != result_of(a.dtype()))) {
    result = testing::AssertionFailure() << count << " launches give " << y.dtype();
  }
  return result << "\nfor " << a.shape() << " by strides " << a.strides() << " @ " << b.shape()
                << " by strides " << b.strides();
}

void expect_matmuls(Inputs& inputs, LayoutSku sku, Pitch pitch, const std::vector<Sizes>& list) {
  for (const auto& [m, n, k] : list) {
    EXPECT_TRUE(
        matmul_matches(inputs.normal({m, k}, {.layout = layout_of_a(sku), .pitch = pitch}),
                       inputs.normal({k, n}, {.layout = layout_of_b(sku), .pitch = pitch})));
  }
}

/// Each of `edges` serves once as m, once as n and once as k, beside others from across the list.
std::vector<Sizes> rotations(const std::vector<int64_t>& edges) {
  std::vector<Sizes> list;
  const size_t count = edges.size();
  for (size_t i = 0; i < count; ++i) {
    list.push_back({edges[i], edges[(i + count / 3) % count], edges[(i + 2 * count / 3) % count]});
  }
  return list;
}

std::vector<Sizes> ragged_sizes() {
  return rotations({1,  2,  3,  5,  6,   7,   8,   9,   13,  15,  16,  17,  31, 32,
                    33, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257});
}

CONFORMANCE_SUITE(SizedMatmul, cases(floats(), kLayoutSkus));

TEST_P(SizedMatmul, IsRightAtRaggedSizesWithOddPitches) {
  expect_matmuls(*this, variant<LayoutSku>(), Pitch::Odd, ragged_sizes());
}

TEST_P(SizedMatmul, IsRightAtRaggedSizesWithAlignedPitches) {
  expect_matmuls(*this, variant<LayoutSku>(), Pitch::Aligned, ragged_sizes());
}

TEST_P(SizedMatmul, IsRightAtMultiplesOfEight) {
  expect_matmuls(*this, variant<LayoutSku>(), Pitch::Tight,
                 rotations({8, 24, 56, 64, 72, 120, 128, 136, 184, 200, 256, 264}));
}

TEST_P(SizedMatmul, IsRightOverSeveralTilesEachWay) {
  expect_matmuls(*this, variant<LayoutSku>(), Pitch::Tight, {{392, 520, 40}, {259, 387, 19}});
}

TEST_P(SizedMatmul, IsRightAcrossBlocksOfK) {
  expect_matmuls(*this, variant<LayoutSku>(), Pitch::Tight,
                 {{37, 67, 511}, {40, 72, 512}, {37, 67, 1025}, {136, 72, 1032}, {40, 24, 2056}});
}

TEST_P(SizedMatmul, IsRightForSmallM) {
  expect_matmuls(*this, variant<LayoutSku>(), Pitch::Tight,
                 {{1, 264, 520}, {1, 131, 1031}, {2, 136, 264}, {5, 131, 259}, {16, 264, 1032}});
}

TEST_P(SizedMatmul, IsRightForALongKAndASmallOutput) {
  expect_matmuls(*this, variant<LayoutSku>(), Pitch::Tight,
                 {{1, 1, 20001}, {7, 5, 10007}, {24, 40, 8200}});
}

TEST_P(SizedMatmul, IsRightInBatches) {
  const Draw left = {.layout = layout_of_a(variant<LayoutSku>())};
  const Draw right = {.layout = layout_of_b(variant<LayoutSku>())};
  for (const auto& [m, n, k] : {Sizes{7, 9, 5}, Sizes{72, 136, 24}}) {
    EXPECT_TRUE(matmul_matches(normal({3, m, k}, left), normal({3, k, n}, right)));
    EXPECT_TRUE(matmul_matches(normal({3, m, k}, left), normal({k, n}, right)));
    EXPECT_TRUE(matmul_matches(normal({m, k}, left), normal({3, k, n}, right)));
    EXPECT_TRUE(matmul_matches(normal({2, 1, m, k}, left), normal({3, k, n}, right)));
  }
}

CONFORMANCE_SUITE(NarrowMatmul,
                  cases({DType::Int8, DType::UInt8, DType::Float8E4M3FN, DType::Float8E5M2},
                        kLayoutSkus));

TEST_P(NarrowMatmul, IsRightAtOddSizes) {
  expect_matmuls(*this, variant<LayoutSku>(), Pitch::Odd,
                 {{1, 67, 131}, {7, 1, 3}, {65, 33, 2}, kOdd, {37, 129, 1031}});
}

TEST_P(NarrowMatmul, IsRightAtMultiplesOfSixteen) {
  expect_matmuls(*this, variant<LayoutSku>(), Pitch::Tight,
                 {{16, 144, 528}, {144, 272, 144}, {48, 32, 4112}});
}

TEST_P(NarrowMatmul, IsRightInBatches) {
  EXPECT_TRUE(matmul_matches(normal({3, 48, 32}, {.layout = layout_of_a(variant<LayoutSku>())}),
                             normal({3, 32, 80}, {.layout = layout_of_b(variant<LayoutSku>())})));
}

CONFORMANCE_SUITE(IntegerMatmul, cases(integers()));

TEST_P(IntegerMatmul, IsExactAtTheEndsOfItsRange) {
  const double value = dtype() == DType::UInt8   ? 255
                       : dtype() == DType::Int8  ? -128
                       : dtype() == DType::Int32 ? 2001
                                                 : 3'000'001;
  const Tensor a = place(broadcast_to(Array(value), {19, 304}), dtype(), device());
  EXPECT_TRUE(matmul_matches(a, matrix_transpose(a)));
  expect_matmuls(*this, LayoutSku::Rcr, Pitch::Tight, {kOdd});
}

CONFORMANCE_SUITE(MatmulLayout, cases({DType::Float32, DType::Float16}, kLayouts));

TEST_P(MatmulLayout, GivesTheValuesOfADenseCopy) {
  const Draw draw = {.layout = variant<Layout>()};
  for (const auto& [m, n, k] : {kOdd, kAligned, Sizes{1, 72, 40}}) {
    EXPECT_TRUE(matmul_matches(normal({m, k}, draw), normal({k, n})));
    EXPECT_TRUE(matmul_matches(normal({m, k}), normal({k, n}, draw)));
  }
  EXPECT_TRUE(matmul_matches(normal({3, 24, 16}, draw), normal({3, 16, 40}, draw)));
}

CONFORMANCE_SUITE(Matmul, cases(floats()));

TEST_P(Matmul, TakesVectors) {
  EXPECT_TRUE(matmul_matches(normal({37}), normal({37})));
  EXPECT_TRUE(matmul_matches(normal({37}), normal({3, 37, 5})));
  EXPECT_TRUE(matmul_matches(normal({3, 70, 37}), normal({37})));
  EXPECT_TRUE(matmul_matches(normal({1031, 264}), normal({264, 1})));
}

TEST_P(Matmul, TransposedFormsCopyNothing) {
  const Tensor a = normal({40, 24});
  const Tensor b = normal({40, 24});
  const Array transposed = matrix_transpose(host(a));
  Tensor y;
  EXPECT_EQ(launches([&] { y = matmul_bt(b, a); }), 1);
  EXPECT_TRUE(matches(y, matmul(host(b), transposed)));
  EXPECT_EQ(launches([&] { y = matmul_at(a, b); }), 1);
  EXPECT_TRUE(matches(y, matmul(transposed, host(b))));
}

TEST_P(Matmul, EmptyInnerDimensionGivesZeros) {
  dirty_memory();
  EXPECT_TRUE(has_values(matmul(empty({3, 0}, on()), empty({0, 8}, on())), std::vector(24, 0.0)));
}

TEST_P(Matmul, EmptyResultsHaveZeroGradients) {
  const std::pair<Shape, Shape> pairs[] = {{{0, 3}, {3, 4}}, {{2, 3}, {3, 0}}, {{0, 2, 3}, {3, 4}}};
  for (const auto& [left, right] : pairs) {
    const Tensors in = leaves({normal(left), normal(right)});
    dirty_memory();
    const Tensor y = matmul(in[0], in[1]);
    EXPECT_EQ(y.size(), 0);
    y.backward(y.detach());
    EXPECT_TRUE(equals(in[0].grad(), Array(left, dtype())));
    EXPECT_TRUE(equals(in[1].grad(), Array(right, dtype())));
  }
}

TEST_P(Matmul, NanAndInfinityStayInTheirRowAndColumn) {
  for (const auto& [m, n, k] : {kOdd, kAligned}) {
    Array a = host(normal({m, k}));
    Array b = host(normal({k, n}));
    a.values[3 * k] = kNaN;
    b.values[(k - 1) * n + 5] = kInf;
    EXPECT_TRUE(matmul_matches(place(a, dtype(), device()), place(b, dtype(), device())));
  }
}

TEST_P(Matmul, AccumulatesWiderThanAHalf) {
  const Tensor a = place(broadcast_to(Array(1), {8, 4096}), dtype(), device());
  EXPECT_TRUE(has_values(matmul_bt(a, a), std::vector(64, 4096.0)));
}

TEST_P(Matmul, GradientsMatchDifferences) {
  const Formula product = [](const auto& in) { return matmul(in[0], in[1]); };
  const std::pair<Shape, Shape> pairs[] = {
      {{5, 7}, {7, 3}}, {{2, 5, 7}, {7, 3}}, {{5, 7}, {2, 7, 3}}, {{2, 1, 3, 5}, {3, 5, 3}},
      {{7}, {2, 7, 3}}, {{2, 5, 7}, {7}},    {{7}, {7}}};
  for (const auto& [left, right] : pairs) {
    EXPECT_TRUE(gradients_match(product, {normal(left), normal(right)})) << left << " @ " << right;
  }
}

CONFORMANCE_SUITE(LargeMatmul, cases({DType::Float32, DType::BFloat16}));

TEST_P(LargeMatmul, SeventyThousandBatchesAreRightToTheLast) {
  EXPECT_TRUE(matmul_matches(normal({70'000, 2, 2}), normal({70'000, 2, 2})));
}

TEST_P(LargeMatmul, MoreTilesThanProcessorsAreAllComputed) {
  expect_matmuls(*this, LayoutSku::Rcr, Pitch::Tight, {{40'008, 24, 16}, {24, 40'008, 16}});
}

TEST_P(LargeMatmul, WideOperandsCrossEveryCacheBlock) {
  expect_matmuls(*this, LayoutSku::Rcr, Pitch::Tight, {{136, 1096, 584}});
}

CONFORMANCE_SUITE(Tf32, cases({DType::Float32}, kLayoutSkus));

TEST_P(Tf32, IsAsAccurateAsFloat16Operands) {
  const Tensor a = normal({kAligned.m, kAligned.k}, {.layout = layout_of_a(variant<LayoutSku>())});
  const Tensor b = normal({kAligned.k, kAligned.n}, {.layout = layout_of_b(variant<LayoutSku>())});
  set_allow_tf32(true);
  const Tensor y = matmul(a, b);
  set_allow_tf32(false);
  // Twice, because a tensor core may truncate.
  const auto rounded = [](const Tensor& x) {
    return astype(astype(host(x), DType::Float16), DType::Float16);
  };
  EXPECT_TRUE(matches(y, matmul(rounded(a), rounded(b))));
}

}  // namespace
}  // namespace tenfuse::test
