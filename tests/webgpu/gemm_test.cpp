// Every GEMM kernel, whether or not the selector would choose it on this adapter.

#include "support/formula.hpp"
#include "webgpu/adapter_test.hpp"

namespace tenfuse::test {
namespace {

using webgpu::GemmKernel;
using webgpu::Tile;

constexpr int64_t kUnsplit = 1024;

std::vector<std::optional<Tile>> every_kernel() {
  std::vector<std::optional<Tile>> kernels(webgpu::tiles().begin(), webgpu::tiles().end());
  kernels.emplace_back();
  return kernels;
}

class GemmKernels : public AdapterTest, public testing::WithParamInterface<std::optional<Tile>> {
 protected:
  /// With shorter stages, if the adapter has too little workgroup memory.
  static std::optional<Tile> fitted_tile() {
    std::optional<Tile> tile = GetParam();
    while (tile && tile->workgroup_bytes() > hardware().workgroup_bytes) tile->k /= 2;
    return tile;
  }

  static Inputs pin(int64_t chunk, DType dtype = DType::Float32, bool unrolled = is_real()) {
    static TestBackend& backend = TestBackend::start(hardware());
    backend.pin(GemmKernel{fitted_tile(), chunk, unrolled});
    return Inputs(dtype, backend.device());
  }

  static bool is_real() { return hardware().kind != webgpu::AdapterKind::Software; }
};

INSTANTIATE_TEST_SUITE_P(, GemmKernels, testing::ValuesIn(every_kernel()), [](const auto& info) {
  const std::optional<Tile>& tile = info.param;
  return tile ? std::to_string(tile->m) + "x" + std::to_string(tile->n) + "x" +
                    std::to_string(tile->k)
              : "direct";
});

AssertionResult layer_matches(const Tensor& a, const Tensor& b, const Tensor& bias) {
  return matches(matmul_bias_activation(a, b, bias, Activation::Gelu),
                 activate(Activation::Gelu, matmul(host(a), host(b)) + host(bias)));
}

TEST_P(GemmKernels, RaggedEdgesInAnyLayout) {
  Inputs inputs = pin(kUnsplit);
  for (const Layout layout : kLayouts) {
    for (const auto [m, n, k] : {std::array{1, 1, 1}, {129, 127, 17}, {15, 131, 49}, {65, 3, 31}}) {
      EXPECT_TRUE(layer_matches(inputs.normal({m, k}, {.layout = layout}),
                                inputs.normal({k, n}, {.layout = layout}), inputs.normal({n})))
          << name(layout) << ", " << m << " x " << n << " x " << k;
    }
  }
}

TEST_P(GemmKernels, VectorLoadsAlongEitherAxis) {
  Inputs inputs = pin(kUnsplit);
  for (const Layout layout : {Layout::Dense, Layout::Transposed}) {
    EXPECT_TRUE(layer_matches(inputs.normal({2, 132, 52}, {.layout = layout}),
                              inputs.normal({2, 52, 140}, {.layout = layout}),
                              inputs.normal({140})))
        << name(layout);
  }
}

TEST_P(GemmKernels, UnrolledStepsAndASplitOfK) {
  Inputs inputs = pin(24, DType::Float32, true);
  EXPECT_TRUE(layer_matches(inputs.normal({2, 132, 52}), inputs.normal({2, 52, 140}),
                            inputs.normal({140})));
}

TEST_P(GemmKernels, Int8IsExact) {
  Inputs inputs = pin(kUnsplit, DType::Int8);
  const Tensor a = inputs.normal({132, 52});
  const Tensor b = inputs.normal({52, 140});
  EXPECT_TRUE(equals(matmul(a, b), matmul(host(a), host(b))));
}

TEST_P(GemmKernels, TheEpilogueSumsOverRows) {
  Inputs inputs = pin(kUnsplit);
  const Tensor a = inputs.normal({132, 52});
  const Tensor b = inputs.normal({52, 140});
  const Tensor bias = inputs.normal({140});
  const Tensor grad = inputs.normal({132, 140});
  const Array d_z = host(grad) * slope(Activation::Silu, matmul(host(a), host(b)) + host(bias));
  EXPECT_TRUE(matches(matmul_bias_activation_bwd(grad, a, b, bias, Activation::Silu).d_bias,
                      sum(d_z, {0})));
}

/// Both ways, so that the blocks lie along k and then along n.
void expect_quantized_layer(Inputs& inputs, QuantFormat format, int64_t rows, int64_t outputs) {
  const QuantizedTensor w = quantize(inputs.normal({outputs, 512}), format);
  const Array values = host(w.to(Device()).dequantize());
  const Tensor x = inputs.normal({rows, 512}).set_requires_grad();
  const Tensor g = inputs.normal({rows, outputs});
  const Tensor y = linear(x, w);
  EXPECT_TRUE(matches(y, linear(host(x), values))) << name(format);
  EXPECT_TRUE(matches(grad(y, {x}, g)[0], matmul(host(g), values))) << name(format);
}

TEST_P(GemmKernels, QuantizedWeights) {
  if (!is_real() && GetParam() && GetParam()->m > 16)
    GTEST_SKIP() << "the tiles share their loads, which a software driver compiles slowly";
  // The conformance suite has every format.
  Inputs inputs = pin(192);
  expect_quantized_layer(inputs, QuantFormat::Q4_K, 9, 131);
}

using Gemm = AdapterTest;

TEST_F(Gemm, QuantizedWeightsThatAreCutWithinABlock) {
  webgpu::Hardware small = hardware();
  small.binding_bytes = 2048;
  TestBackend& backend = TestBackend::start(small);
  Inputs inputs(DType::Float32, backend.device());
  for (const std::optional<Tile>& tile : {std::optional<Tile>(), {webgpu::tiles().back()}}) {
    backend.pin(GemmKernel{tile, 50});
    expect_quantized_layer(inputs, QuantFormat::Q6_K, 2, 11);
  }
}

TEST_F(Gemm, AQuantizedWeightIsNeverMadeDense) {
  Inputs inputs(DType::Float32, device());
  const QuantizedTensor w = quantize(inputs.normal({512, 256}), QuantFormat::Q4_0);
  const Tensor x = inputs.normal({1, 256});
  reset_stats();
  const int64_t before = stats().peak_bytes;
  linear(x, w);
  EXPECT_LT(stats().peak_bytes - before, w.nbytes());
}

TEST_F(Gemm, AnEpilogueThatLeavesNoBindingsRunsApart) {
  webgpu::Hardware few = hardware();
  few.storage_bindings = 4;
  Inputs inputs(DType::Float32, TestBackend::start(few).device());
  const Formula formula = [](const auto& x) {
    return linear(x[0], x[1], x[2], Activation::Tanh, x[3]);
  };
  EXPECT_TRUE(values_match(formula, {inputs.normal({5, 7}), inputs.normal({3, 7}),
                                     inputs.normal({3}), inputs.normal({5, 3})}));
}

TEST_F(Gemm, TenBatchAxesThatCannotBeMerged) {
  Inputs inputs(DType::Float32, device());
  const Tensor a = inputs.normal({2, 1, 2, 1, 2, 1, 2, 1, 2, 1, 2, 3});
  const Tensor b = inputs.normal({1, 2, 1, 2, 1, 2, 1, 2, 1, 2, 3, 2});
  EXPECT_TRUE(matches(matmul(a, b), matmul(host(a), host(b))));
}

TEST_F(Gemm, AVeryLongInnerDimensionIsSummedToTheEnd) {
  const Tensor x = ones({200001}, {.device = device()});
  EXPECT_TRUE(has_values(matmul(x, x), {200001}));
}

}  // namespace
}  // namespace tenfuse::test
