// What WGSL leaves to the driver, and the paths that only a real GPU's hardware model chooses.

#include <cmath>

#include "support/formats.hpp"
#include "support/line_kernels.hpp"
#include "webgpu/adapter_test.hpp"

namespace tenfuse::test {
namespace {

using Numerics = AdapterTest;

/// Both signs, with magnitudes spread evenly over the exponents from `lowest` to `highest`.
std::vector<double> spread(double lowest, double highest) {
  constexpr int kCount = 2000;
  std::vector<double> values;
  for (int i = 0; i < kCount; ++i) {
    const auto size = static_cast<float>(std::exp2(lowest + (highest - lowest) * i / kCount));
    values.insert(values.end(), {size, -size});
  }
  return values;
}

/// The largest relative error in units of float32's epsilon, where `expected` is a normal float32.
double worst_error(const Tensor& actual, const std::function<double(size_t)>& expected) {
  const std::vector<double> values = host(actual).values;
  double worst = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    if (!std::isnormal(static_cast<float>(expected(i)))) continue;
    const double error = std::abs(values[i] / expected(i) - 1) * 0x1p23;
    worst = std::isnan(error) ? kInf : std::max(worst, error);
  }
  return worst;
}

TEST_F(Numerics, FunctionsAreAccurateOverTheWholeRange) {
  const std::vector<double> x = spread(-100, 127.9);
  const Tensor input = Inputs(DType::Float32, device()).tensor(x);
  for (const UnaryOp op : {UnaryOp::Exp, UnaryOp::Log, UnaryOp::Sqrt, UnaryOp::Sin, UnaryOp::Cos,
                           UnaryOp::Tanh, UnaryOp::Erf, UnaryOp::Sigmoid}) {
    EXPECT_LE(worst_error(unary(op, input), [&](size_t i) { return reference::formula(op, x[i]); }),
              4)
        << name(op);
  }
}

TEST_F(Numerics, PowIsAccurateForLargeResults) {
  const std::vector<double> base = spread(-30, 30);
  const Inputs inputs(DType::Float32, device());
  for (const double exponent : {-3.75, -3.0, 0.3125, 4.0, 4.125}) {
    EXPECT_LE(worst_error(pow(inputs.tensor(base), inputs.tensor({exponent})),
                          [&](size_t i) { return std::pow(base[i], exponent); }),
              6)
        << exponent;
  }
}

TEST_F(Numerics, ExactQuotientsAndRootsAreExact) {
  const Tensor x = arange(1, 4000, 1, {.dtype = DType::Float32, .device = device()});
  EXPECT_TRUE(same_bits((x * x) / x, x));
  EXPECT_TRUE(same_bits(sqrt(x * x), x));
}

TEST_F(Numerics, EveryNarrowFloatSurvivesFloat32) {
  for (const DType dtype : {DType::Float16, DType::Float8E4M3FN, DType::Float8E5M2}) {
    std::vector<double> values(size_t{1} << (8 * itemsize(dtype)));
    for (uint32_t bits = 0; bits < values.size(); ++bits) {
      values[bits] = reference::decode(reinterpret_cast<const std::byte*>(&bits), dtype);
    }
    const Tensor wide = Inputs(dtype, device()).tensor(values).astype(DType::Float32);
    EXPECT_TRUE(has_values(wide, values)) << dtype;
    EXPECT_TRUE(has_values(wide.astype(dtype), values)) << dtype;
  }
}

class AsADiscreteGpu : public AdapterTest {
 protected:
  static Inputs draw() {
    static const Device discrete = [] {
      webgpu::Hardware model = hardware();
      model.kind = webgpu::AdapterKind::Discrete;
      return TestBackend::start(model).device();
    }();
    return Inputs(DType::Float32, discrete);
  }
};

TEST_F(AsADiscreteGpu, RowsOfEveryWidthOfLanes) {
  Inputs inputs = draw();
  for (const int64_t extent : {17, 64, 130, 1000, 4096, 40000}) {
    const Tensor x = inputs.normal({80000 / extent, extent});
    for (const int64_t axis : {0, 1}) {
      SCOPED_TRACE(testing::Message() << x.shape() << " along " << axis);
      EXPECT_TRUE(matches(sum(x, axis), sum(host(x), {axis})));
      EXPECT_TRUE(matches(softmax(x, axis), softmax(host(x), axis)));
    }
  }
}

TEST_F(AsADiscreteGpu, Norms) {
  Inputs inputs = draw();
  for (const Shape& shape : {Shape{5, 1}, Shape{9, 130}, Shape{23, 768}, Shape{2, 40000}}) {
    EXPECT_TRUE(norms_match(inputs, shape));
  }
  EXPECT_TRUE(norms_match(inputs, {37, 130}, Layout::Transposed));
}

TEST_F(AsADiscreteGpu, Scans) {
  Inputs inputs = draw();
  for (const Shape& shape :
       {Shape{300, 7, 1}, Shape{3, 9001, 1}, Shape{2, 20000, 1}, Shape{2, 301, 17}}) {
    EXPECT_TRUE(scans_match(inputs, shape));
  }
}

TEST_F(AsADiscreteGpu, Sorts) {
  Inputs inputs = draw();
  for (const Shape& shape :
       {Shape{5, 1, 1}, Shape{300, 7, 1}, Shape{2, 5000, 1}, Shape{2, 1025, 3}}) {
    EXPECT_TRUE(sorts_match(inputs, shape));
  }
}

TEST_F(AsADiscreteGpu, SortedIndicesAreAddedInTheirFirstOrder) {
  Inputs inputs = draw();
  const Tensor index = inputs.uniform({20000}, 0, 50, {.dtype = DType::Int64});
  const Tensor source = inputs.normal({20000});
  const std::vector<int64_t> rows = index.to_vector<int64_t>();
  const std::vector<float> values = source.to_vector<float>();
  std::vector<float> sums(50);
  for (size_t j = 0; j < rows.size(); ++j) sums[rows[j]] += values[j];
  const TensorOptions there{.device = source.device()};
  EXPECT_EQ(index_add(zeros({50}, there), 0, index, source).to_vector<float>(), sums);
  EXPECT_FAILS(IndexOutOfRange, host(index_add(zeros({49}, there), 0, index, source)), "index 49");
}

TEST_F(AsADiscreteGpu, IndexingWithVectors) {
  Inputs inputs = draw();
  const Tensor table = inputs.normal({50, 64});
  const Tensor index = inputs.uniform({300}, 0, 50, {.dtype = DType::Int64});
  const Tensor source = inputs.normal({300, 64});
  EXPECT_TRUE(equals(index_select(table, 0, index), index_select(host(table), 0, host(index))));
  EXPECT_TRUE(matches(index_add(table, 0, index, source),
                      index_add(host(table), 0, host(index), host(source))));
}

}  // namespace
}  // namespace tenfuse::test
