// Sizes and layouts that reach each variant of the bandwidth kernels. Small tensors, which most of
// the conformance suite uses, take only a few of them.

#include <cmath>

#include "cuda/programs.hpp"
#include "cuda/support.hpp"
#include "support/formats.hpp"
#include "support/line_kernels.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

using enum DType;

class GpuKernels : public NeedsGpu, public testing::WithParamInterface<DType>, public Inputs {
 protected:
  GpuKernels() : Inputs(GetParam(), kGpu) {}

  void expect_softmax(const Tensor& x, int64_t axis) {
    SCOPED_TRACE(testing::PrintToString(x.shape()));
    const Tensor y = softmax(x, axis);
    EXPECT_TRUE(matches(y, softmax(host(x), axis)));
    EXPECT_TRUE(matches(log_softmax(x, axis), log_softmax(host(x), axis)));
    EXPECT_TRUE(matches(softmax_bwd(x, y, axis), softmax_bwd(host(x), host(y), axis)));
  }
};

INSTANTIATE_TEST_SUITE_P(, GpuKernels, testing::Values(Float64, Float32, Float16, BFloat16),
                         testing::PrintToStringParamName());

TEST_P(GpuKernels, MapTakesEveryLayout) {
  for (const Shape& shape : {Shape{3, 75, 168}, Shape{3, 72, 167}}) {
    for (const Layout layout : kLayouts) {
      const Tensor a = normal(shape, {.layout = layout});
      const Tensor b = normal(shape);
      EXPECT_TRUE(matches(a * b, host(a) * host(b))) << shape << name(layout);
    }
  }
}

TEST_P(GpuKernels, MapBroadcastsAlongEachAxis) {
  const Tensor a = normal({5, 43, 168});
  for (const Shape& shape : {Shape{168}, Shape{43, 1}, Shape{5, 1, 168}, Shape{1}}) {
    const Tensor b = normal(shape);
    EXPECT_TRUE(matches(a * b, host(a) * host(b))) << shape;
  }
}

TEST_P(GpuKernels, MapConvertsPacksOfEveryDType) {
  const Tensor x = normal({40'000}, {.scale = 100});
  for (const DType dtype : kAllDTypes) {
    Array expected = host(x);
    for (double& value : expected.values) value = reference::convert(value, dtype, GetParam());
    const Tensor converted = x.astype(dtype);
    EXPECT_TRUE(equals(converted, expected)) << dtype;
    EXPECT_TRUE(equals(converted.astype(Float64), expected)) << dtype;
  }
}

TEST_P(GpuKernels, MapSumsBothWaysInOnePass) {
  const Shape shapes[] = {{1, 1},     {7, 5},     {128, 512}, {131, 509}, {3001, 264},
                          {3, 40000}, {1, 70001}, {20001, 8}, {20001, 3}, {70001, 1}};
  for (const Shape& shape : shapes) {
    SCOPED_TRACE(testing::PrintToString(shape));
    const Tensor a = normal(shape);
    const Tensor b = normal(shape);
    const Tensor product = normal(shape);
    const Tensor over_rows = normal({shape[1]});
    const Tensor over_columns = normal({shape[0], 1});
    const View inputs[] = {view_of(a), view_of(b)};
    View outputs[] = {view_of(product), view_of(broadcast_to(over_rows, shape)),
                      view_of(broadcast_to(over_columns, shape))};
    outputs[1].strides = {0, 1};
    outputs[2].strides = {1, 0};
    backend_for(kGpu).map({product_with_sums(GetParam()), shape, inputs, {}, outputs});
    const Array expected = host(a) * host(b);
    EXPECT_TRUE(matches(product, expected));
    EXPECT_TRUE(matches(over_rows, sum(expected, {0})));
    EXPECT_TRUE(matches(over_columns, sum(expected, {1}, true)));
  }
}

TEST_P(GpuKernels, ReductionsTakeEveryTeamShape) {
  const Shape shapes[] = {{1, 300'000, 1}, {1, 100'001, 1}, {9000, 40, 1},  {9000, 11, 1},
                          {1, 3001, 136},  {1, 5, 70'000},  {3, 40'001, 3}, {3000, 33, 3}};
  for (const Shape& shape : shapes) {
    const Tensor x = normal(shape);
    const Array values = host(x);
    EXPECT_TRUE(matches(sum(x, 1), sum(values, {1}))) << shape;
    EXPECT_TRUE(equals(min(x, 1), reduce(ReduceOp::Min, values, {1}))) << shape;
    EXPECT_TRUE(equals(argmax(x, 1), argmax(values, 1))) << shape;
  }
}

TEST_P(GpuKernels, SoftmaxTakesRowsForAWarpABlockAndACluster) {
  for (const int64_t columns : {16, 101, 200, 513, 1025, 2048, 8191, 16392, 50257, 70'000}) {
    expect_softmax(normal({columns < 5000 ? 37 : 9, columns}, {.scale = 3}), 1);
  }
}

TEST_P(GpuKernels, SoftmaxTakesLinesThatFitNoCluster) {
  expect_softmax(normal({2, 600'001}), 1);
  expect_softmax(normal({2, 9000, 37}), 1);
}

TEST_P(GpuKernels, SoftmaxSharesUnalignedAndStridedLinesOverACluster) {
  expect_softmax(normal({3, 20'000}, {.layout = Layout::Offset}), 1);
  expect_softmax(normal({2, 900, 37}), 1);
  expect_softmax(normal({2, 9000, 3}), 1);
}

TEST_P(GpuKernels, NormsTakeRowsForAWarpABlockAClusterAndMore) {
  for (const int64_t columns : {1, 8, 101, 768, 1025, 4096, 16392, 50257, 600'000}) {
    EXPECT_TRUE(norms_match(*this, {columns < 5000 ? 19 : 2, columns}));
  }
  EXPECT_TRUE(norms_match(*this, {37, 264}, Layout::Transposed));
}

TEST_P(GpuKernels, AnEmbeddingAndItsGradientMatch) {
  const Tensor table = normal({3000, 136});
  const Tensor source = normal({9001, 136});
  for (const double distinct : {1, 3000}) {
    const Tensor index = uniform({9001}, 0, distinct, {.dtype = Int32});
    EXPECT_TRUE(equals(index_select(table, 0, index), index_select(host(table), 0, host(index))));
    EXPECT_TRUE(matches(index_add(table, 0, index, source),
                        index_add(host(table), 0, host(index), host(source))));
  }
}

TEST_P(GpuKernels, ArgmaxOfNothingButTheLowestIsTheFirst) {
  const Tensor x = full({3, 100'000}, -kInf, {GetParam(), kGpu});
  assign(select(select(x, 0, 1), 0, 77'777), 0);
  EXPECT_TRUE(has_values(argmax(x, 1), {0, 77'777, 0}));
}

class GpuLines : public NeedsGpu, public testing::WithParamInterface<DType>, public Inputs {
 protected:
  GpuLines() : Inputs(GetParam(), kGpu) {}
};

INSTANTIATE_TEST_SUITE_P(, GpuLines, testing::Values(Float64, Float32, Int64, Int32),
                         testing::PrintToStringParamName());

TEST_P(GpuLines, ScansTakeEveryTeamShape) {
  const Shape shapes[] = {{1, 1, 1},    {1, 100'001, 1}, {3, 4100, 1}, {9000, 11, 1},
                          {1, 601, 70}, {1, 5, 9000},    {2, 9001, 3}, {3000, 13, 3}};
  for (const Shape& shape : shapes) EXPECT_TRUE(scans_match(*this, shape));
  for (const Layout layout : kLayouts) EXPECT_TRUE(scans_match(*this, {3, 200, 5}, layout));
}

TEST_P(GpuLines, SortsTakeShortLinesAndOddNumbersOfRuns) {
  const Shape shapes[] = {{5, 1, 1},    {700, 3, 1},  {9, 100, 3},   {2, 1024, 1},
                          {2, 1025, 2}, {1, 5000, 1}, {1, 50'257, 1}};
  for (const Shape& shape : shapes) EXPECT_TRUE(sorts_match(*this, shape));
  for (const Layout layout : kLayouts) EXPECT_TRUE(sorts_match(*this, {3, 40, 5}, layout));
}

class GpuActivations : public NeedsGpu {
 protected:
  /// The largest error of `op` over [-limit, limit], in units of the gap above its value.
  static double worst_error(UnaryOp op, DType dtype, double limit) {
    const Tensor x = Inputs(dtype, kGpu).uniform({1 << 18}, -limit, limit);
    const Array inputs = host(x);
    const Array results = host(fused_map([&](const Expr& value) { return unary(op, value); }, x));
    double worst = 0;
    for (int64_t i = 0; i < inputs.size(); ++i) {
      const double exact = reference::formula(op, inputs.values[i]);
      const double gap = std::max(std::ldexp(reference::epsilon(dtype), std::ilogb(exact)),
                                  2 * reference::underflow(dtype));
      const double error = std::abs(results.values[i] - exact) / gap;
      worst = std::isnan(error) ? kInf : std::max(worst, error);
    }
    return worst;
  }
};

TEST_F(GpuActivations, AreWithinAFewUnitsOfFloat32sLastPlace) {
  for (const UnaryOp op : {UnaryOp::Gelu, UnaryOp::Silu, UnaryOp::Sigmoid, UnaryOp::Tanh}) {
    EXPECT_LT(worst_error(op, Float32, 12), 8) << name(op);
  }
}

TEST_F(GpuActivations, AreWithinOneUnitOfAHalfsLastPlace) {
  for (const UnaryOp op :
       {UnaryOp::Gelu, UnaryOp::GeluTanh, UnaryOp::Silu, UnaryOp::Sigmoid, UnaryOp::Tanh}) {
    for (const DType dtype : {Float16, BFloat16}) {
      for (const double limit : {0.05, 5.0}) {
        EXPECT_LT(worst_error(op, dtype, limit), 1) << name(op) << " " << dtype;
      }
    }
  }
}

}  // namespace
}  // namespace tenfuse::test
