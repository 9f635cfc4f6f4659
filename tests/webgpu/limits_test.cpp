// WebGPU's limits on a binding and on a grid, and its rules on aliasing and alignment.

#include <numeric>

#include "support/formula.hpp"
#include "support/line_kernels.hpp"
#include "webgpu/adapter_test.hpp"

namespace tenfuse::test {
namespace {

/// Bindings of 2 KiB put small tensors on the paths of huge ones.
class SmallBindings : public AdapterTest {
 protected:
  static TestBackend& backend() {
    static TestBackend& small = []() -> TestBackend& {
      webgpu::Hardware limits = hardware();
      limits.binding_bytes = 2048;
      return TestBackend::start(limits);
    }();
    return small;
  }

  static Inputs draw() {
    backend().pin(std::nullopt);
    return Inputs(DType::Float32, backend().device());
  }
};

TEST_F(SmallBindings, Map) {
  Inputs inputs = draw();
  for (const Layout layout : kLayouts) {
    const Tensor a = inputs.normal({3, 37, 29}, {.layout = layout});
    const Tensor b = inputs.normal({37, 29});
    EXPECT_TRUE(matches(a * b, host(a) * host(b))) << name(layout);
  }
}

TEST_F(SmallBindings, PositionsRunOnAcrossBindings) {
  std::vector<double> expected(3001);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_TRUE(has_values(arange(0, 3001, 1, {.device = backend().device()}), expected));
}

TEST_F(SmallBindings, SumsInAMap) {
  Inputs inputs = draw();
  const Tensors x = leaves({inputs.normal({70, 1}), inputs.normal({1, 45})});
  const Tensor grad = inputs.normal({70, 45});
  fused_map([](const Expr& a, const Expr& b) { return a * b; }, x[0], x[1]).backward(grad);
  EXPECT_TRUE(matches(x[0].grad(), sum(host(grad) * host(x[1]), {1}, true)));
  EXPECT_TRUE(matches(x[1].grad(), sum(host(grad) * host(x[0]), {0}, true)));
}

TEST_F(SmallBindings, SumsOverTheColumnsOfALargeMap) {
  Inputs whole(DType::Float32, device());
  Inputs cut = draw();
  for (const auto& [inputs, columns] : {std::pair(&whole, 1000), {&whole, 131}, {&cut, 100}}) {
    const Shape shape = {40000 / columns, columns};
    const Tensor scale = inputs->normal({shape[0], 1}).set_requires_grad();
    const Tensor x = inputs->normal(shape);
    const Tensor grad = inputs->normal(shape);
    (scale * x).backward(grad);
    EXPECT_TRUE(matches(scale.grad(), sum(host(grad) * host(x), {1}, true))) << shape;
  }
}

TEST_F(SmallBindings, Gemm) {
  Inputs inputs = draw();
  for (const std::optional<webgpu::Tile>& tile :
       {std::optional<webgpu::Tile>(), std::optional(webgpu::tiles().back())}) {
    backend().pin(webgpu::GemmKernel{tile, 64});
    for (const int64_t k : {3, 41}) {
      const Tensor a = inputs.normal({50, k});
      const Tensor b = inputs.normal({k, 30});
      const Tensor bias = inputs.normal({30});
      const Tensor grad = inputs.normal({50, 30});
      const Array z = matmul(host(a), host(b)) + host(bias);
      EXPECT_TRUE(matches(matmul_bias(a, b, bias), z));
      EXPECT_TRUE(matches(matmul_bias_activation_bwd(grad, a, b, bias, Activation::Tanh).d_bias,
                          sum(host(grad) * slope(Activation::Tanh, z), {0})));
    }
  }
}

TEST_F(SmallBindings, RowsAlongEveryAxis) {
  Inputs inputs = draw();
  for (const Shape& shape : {Shape{3, 1500}, Shape{700, 5}}) {
    const Tensor x = inputs.normal(shape);
    const Tensor grad = inputs.normal(shape);
    for (const int64_t axis : {0, 1}) {
      SCOPED_TRACE(testing::Message() << shape << " along " << axis);
      EXPECT_TRUE(matches(sum(x, axis), sum(host(x), {axis})));
      EXPECT_TRUE(equals(argmax(x, axis), argmax(host(x), axis)));
      EXPECT_TRUE(matches(softmax(x, axis), softmax(host(x), axis)));
      EXPECT_TRUE(matches(softmax_bwd(grad, x, axis), softmax_bwd(host(grad), host(x), axis)));
    }
  }
}

TEST_F(SmallBindings, NormsScansAndSorts) {
  Inputs inputs = draw();
  EXPECT_TRUE(norms_match(inputs, {3, 1500}));
  EXPECT_TRUE(norms_match(inputs, {300, 5}, Layout::Transposed));
  for (const Shape& shape : {Shape{2, 1500, 1}, Shape{1, 9, 300}}) {
    EXPECT_TRUE(scans_match(inputs, shape));
    EXPECT_TRUE(sorts_match(inputs, shape));
  }
}

TEST_F(SmallBindings, Indexing) {
  webgpu::Hardware discrete = hardware();
  discrete.kind = webgpu::AdapterKind::Discrete;
  discrete.binding_bytes = 2048;
  for (Inputs inputs : {draw(), Inputs(DType::Float32, TestBackend::start(discrete).device())}) {
    const Tensor table = inputs.normal({300, 7});
    const Tensor index = inputs.uniform({400}, 0, 300, {.dtype = DType::Int64});
    const Tensor source = inputs.normal({400, 7});
    EXPECT_TRUE(equals(index_select(table, 0, index), index_select(host(table), 0, host(index))));
    EXPECT_TRUE(matches(index_add(table, 0, index, source),
                        index_add(host(table), 0, host(index), host(source))));
  }
}

using Limits = AdapterTest;

TEST_F(Limits, ATensorAboveTheBindingLimit) {
  const int64_t count = hardware().binding_bytes / 4 + 4099;
  if (count * 4 > hardware().buffer_bytes) GTEST_SKIP() << "a binding is as large as a buffer";
  const Tensor x = arange(0, count, 1, {.dtype = DType::Int32, .device = device()});
  EXPECT_EQ(sum(x).item<int64_t>(), count * (count - 1) / 2);
  EXPECT_EQ(select(x, 0, -1).item<int64_t>(), count - 1);
}

TEST_F(Limits, MoreThan65535Workgroups) {
  // Rows of three keep it to one element a thread.
  const int64_t rows = 65537 * webgpu::kWorkgroupThreads / 3;
  const Tensor row = asarray({1.F, 2.F, 3.F}, {.device = device()});
  const Tensor x = contiguous(broadcast_to(row, {rows, 3}));
  const std::vector<float> values = x.to_vector<float>();
  EXPECT_EQ(std::accumulate(values.begin(), values.end(), 0.0), 6.0 * rows);
}

TEST_F(Limits, ManyIndicesAreAddedInOrder) {
  Inputs inputs(DType::Float32, device());
  const Tensor index = inputs.uniform({70000}, 0, 5, {.dtype = DType::Int32});
  const Tensor source = inputs.normal({70000});
  const std::vector<int32_t> rows = index.to_vector<int32_t>();
  const std::vector<float> values = source.to_vector<float>();
  std::vector<float> sums(5);
  for (size_t j = 0; j < rows.size(); ++j) sums[rows[j]] += values[j];
  EXPECT_EQ(index_add(zeros({5}, {.device = device()}), 0, index, source).to_vector<float>(), sums);
}

TEST_F(Limits, OneBufferAsSeveralInputsAndTheOutput) {
  for (const DType dtype : {DType::Float32, DType::Float16, DType::Int8}) {
    for (const int64_t count : {7, 40000}) {
      const Tensor both = full({2, count}, 3, {.dtype = dtype, .device = device()});
      Tensor x = select(both, 0, 0);
      EXPECT_TRUE(has_values(x * x, std::vector<double>(count, 9)));
      x += x;
      x += select(both, 0, 1);
      std::vector<double> expected(count, 9);
      expected.resize(2 * count, 3);
      EXPECT_TRUE(has_values(both, expected)) << dtype << ", " << count;
    }
  }
}

TEST_F(Limits, CopiesTakeAnyByteRange) {
  Backend& backend = backend_for(device());
  std::vector<uint8_t> expected(14);
  const std::shared_ptr<Storage> storage = allocate_storage(device(), std::ssize(expected));
  backend.upload(expected.data(), *storage, 0, std::ssize(expected));
  uint8_t next = 0;
  for (int64_t offset = 0; offset < std::ssize(expected); ++offset) {
    for (int64_t bytes = 1; offset + bytes <= std::ssize(expected); ++bytes) {
      std::vector<uint8_t> part(bytes);
      for (int64_t i = 0; i < bytes; ++i) expected[offset + i] = ++next;
      backend.upload(&expected[offset], *storage, offset, bytes);
      backend.download(*storage, offset, part.data(), bytes);
      ASSERT_TRUE(std::equal(part.begin(), part.end(), &expected[offset]));
      part.resize(expected.size());
      backend.download(*storage, 0, part.data(), std::ssize(part));
      ASSERT_EQ(part, expected);
    }
  }
}

TEST_F(Limits, AnUploadComesAfterKernelsThatReadTheOldValues) {
  const Tensor x = asarray({1.F, 2.F}, {.device = device()});
  const Tensor doubled = x + x;
  const std::array<float, 2> later = {5, 6};
  backend_for(device()).upload(later.data(), *x.storage(), 0, sizeof(later));
  EXPECT_TRUE(has_values(doubled + x, {7, 10}));
}

}  // namespace
}  // namespace tenfuse::test
