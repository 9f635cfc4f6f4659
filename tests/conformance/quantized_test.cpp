// Quantized weights, and batch invariance. Python's tests hold the blocks to the `gguf` package.

#include <cmath>

#include "conformance/device_test.hpp"

namespace tenfuse::test {
namespace {

CONFORMANCE_SUITE(Quantized, cases({DType::Float32, DType::BFloat16}, kAllQuantFormats));

/// The values as the CPU reads them, with the rounding that a kernel of `dtype` may add.
Array values_of(const QuantizedTensor& weight, DType dtype) {
  return astype(host(weight.to(Device()).dequantize()), dtype);
}

/// Calls a setter with true now, and with false at the end of the scope.
class SwitchedOn {
 public:
  explicit SwitchedOn(void (*set)(bool)) : set_(set) { set_(true); }
  SwitchedOn(const SwitchedOn&) = delete;
  SwitchedOn& operator=(const SwitchedOn&) = delete;
  ~SwitchedOn() { set_(false); }

 private:
  void (*set_)(bool);
};

TEST_P(Quantized, DequantizesToValuesNearTheWeights) {
  const Tensor dense = normal({3, 512});
  const QuantizedTensor weight = quantize(dense, variant<QuantFormat>());
  const double bits = 8.0 * static_cast<double>(weight.nbytes()) / (3 * 512);
  EXPECT_TRUE(has_values(weight.dequantize(), host(dense).values, 20 * std::exp2(-bits)));
  EXPECT_TRUE(equals(weight.dequantize(), host(weight.to(Device()).dequantize())));
}

TEST_P(Quantized, LinearIsThatOfTheValuesBothWays) {
  const QuantizedTensor w = quantize(weight({21, 512}), variant<QuantFormat>());
  const Array values = values_of(w, dtype());
  for (const int64_t rows : {1, 3, 30}) {
    const Tensor x = normal({rows, 512}).set_requires_grad(), g = normal({rows, 21});
    const Tensor y = linear(x, w);
    EXPECT_TRUE(matches(y, linear(host(x), values)));
    EXPECT_TRUE(matches(grad(y, {x}, g)[0], matmul(host(g), values)));
  }
}

TEST_P(Quantized, ActivationsThatFitEightBitsLoseNothing) {
  const int64_t width = 256 + block_size(variant<QuantFormat>());
  const QuantizedTensor w = quantize(weight({19, width}), variant<QuantFormat>());
  std::vector<double> integers(7 * width);
  for (int64_t i = 0; i < 7 * width; ++i)
    integers[i] = static_cast<double>(i % 32 == 5 ? -127 : below(255) - 127);
  const Tensor x = tensor({7, width}, integers);
  const SwitchedOn int8(set_allow_int8_activations);
  EXPECT_TRUE(matches(linear(x, w), linear(host(x), values_of(w, dtype()))));
}

TEST_P(Quantized, IsRefusedAsAnythingButAWeight) {
  const Tensor w = quantize(weight({256, 256}), variant<QuantFormat>());
  EXPECT_FAILS(DTypeMismatch, exp(w), "exp: ", "dequantize");
  EXPECT_FAILS(DTypeMismatch, linear(w, normal({2, 256})), "linear: ", "only a weight");
  EXPECT_FAILS(DTypeMismatch, sum(w), "quantized");
  EXPECT_FAILS(DTypeMismatch, w.to_vector(), "quantized");
  EXPECT_FAILS(DTypeMismatch, w.set_requires_grad(), "frozen");
  EXPECT_FAILS(InvalidArgument, linear(normal({2, 16}), slice(w, 1, 0, 16)), "cuts its blocks");
}

CONFORMANCE_SUITE(BatchInvariance, cases(single_and_half_precision()));

TEST_P(BatchInvariance, ARowHasTheBitsThatItHasAlone) {
  if (!backend_for(device()).has_batch_invariance()) GTEST_SKIP() << "this backend refuses it";
  const SwitchedOn invariant(set_batch_invariant);
  for (const Tensor& w :
       {weight({37, 1100}), Tensor(quantize(weight({37, 1120}), QuantFormat::Q5_0))}) {
    const Tensor x = normal({20, w.shape()[1]});
    const auto rows = [&](int64_t count) {
      return gemm(slice(x, 0, 0, count), matrix_transpose(w), {.out_dtype = DType::Float32});
    };
    const Tensor all = rows(20);
    for (const int64_t count : {1, 3, 9})
      EXPECT_TRUE(same_bits(rows(count), slice(all, 0, 0, count))) << count;
  }
}

}  // namespace
}  // namespace tenfuse::test
