#include <gtest/gtest.h>

#include <functional>

#include "cpu/threads.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse {
namespace {

std::vector<std::byte> bytes_of(const std::vector<Tensor>& tensors) {
  std::vector<std::byte> bytes;
  for (const Tensor& tensor : tensors) {
    const size_t start = bytes.size();
    bytes.resize(start + tensor.size() * itemsize(tensor.dtype()));
    tensor.copy_to_host(bytes.data() + start, tensor.dtype());
  }
  return bytes;
}

class KernelThreadCount : public testing::TestWithParam<DType> {
 protected:
  Tensor normal(const Shape& shape) const {
    return randn(shape, {.dtype = GetParam()}, generator_);
  }

  static void expect_same_bits(const std::function<std::vector<Tensor>()>& work) {
    const ScopedThreads one(1);
    const std::vector<std::byte> first = bytes_of(work());
    for (const int count : {2, 3, 16}) {
      const ScopedThreads threads(count);
      EXPECT_TRUE(bytes_of(work()) == first) << "with " << count << " threads";
    }
  }

 private:
  Generator generator_{1};
};

TEST_P(KernelThreadCount, DoesNotChangeALayerOrItsGradients) {
  const std::array<int64_t, 3> sizes[] = {
      {150, 170, 900}, {1, 700, 1500}, {12, 700, 900}, {24, 40, 9000}, {3000, 40, 20}};
  for (const auto& [m, n, k] : sizes) {
    SCOPED_TRACE(testing::Message() << m << " x " << n << " x " << k);
    const Tensor x = normal({m, k}), weight = normal({n, k}) * 0.05, bias = normal({n}),
                 seed = normal({m, n});
    expect_same_bits([&] {
      const Tensor b = matrix_transpose(weight);
      const MatmulGradients gradients =
          matmul_bias_activation_bwd(seed, x, b, bias, Activation::Gelu);
      return std::vector{linear(x, weight, bias, Activation::Gelu), gradients.d_a, gradients.d_b,
                         gradients.d_bias};
    });
  }
}

TEST_P(KernelThreadCount, DoesNotChangeABatchOfGemms) {
  const Tensor a = normal({7, 50, 60}), b = normal({7, 60, 70}), tiny = normal({5000, 3, 3});
  expect_same_bits([&] { return std::vector{matmul(a, b), matmul(tiny, tiny)}; });
}

TEST_P(KernelThreadCount, DoesNotChangeSumsInsideAMap) {
  const Tensor x = normal({700, 1500}), seed = normal({700, 1500});
  const std::vector<Tensor> operands = {normal({1500}).set_requires_grad(),
                                        normal({700, 1}).set_requires_grad()};
  const auto formula = [](Expr value, Expr row, Expr column) { return value * row * column; };
  expect_same_bits(
      [&] { return grad(fused_map(formula, x, operands[0], operands[1]), operands, seed); });
}

TEST_P(KernelThreadCount, DoesNotChangeReductionsOrSoftmax) {
  for (const Shape& shape : {Shape{300, 1001}, Shape{30001, 10}}) {
    const Tensor x = normal(shape);
    expect_same_bits([&] {
      return std::vector{sum(x),     sum(x, 0),     sum(x, 1),        argmax(x),
                         softmax(x), softmax(x, 0), softmax_bwd(x, x)};
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Floats, KernelThreadCount,
                         testing::Values(DType::Float64, DType::Float32, DType::BFloat16),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tenfuse
