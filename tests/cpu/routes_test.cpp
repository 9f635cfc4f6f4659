// GEMMs large enough to cross every block of every route. The operands are small integers, so
// all dtypes give the exact result.

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <tuple>

#include "cpu/threads.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse {
namespace {

struct Size {
  const char* name;
  int64_t m, n, k;
};

constexpr Size kSizes[] = {
    {"many_rows", 1190, 70, 133},   {"many_columns", 70, 1190, 133}, {"blocks_of_k", 67, 301, 1701},
    {"split_k", 37, 45, 5003},      {"one_row", 1, 1100, 2052},      {"few_rows", 15, 1100, 2052},
    {"two_columns", 1100, 2, 2052}, {"four_rows", 4, 515, 300},      {"one_long_sum", 1, 1, 40001},
    {"whole_tiles", 64, 128, 2048}, {"two_long_rows", 2, 6, 99001},  {"seven_rows", 7, 203, 9001},
};

/// A GEMM, and a check of it that costs no more than reading it: for a random vector v,
/// `(a @ b) @ v` must equal `a @ (b @ v)`.
class CheckedGemm {
 public:
  CheckedGemm(const Size& size, DType dtype) : size_(size), v_(size.n) {
    const bool is_byte = dtype == DType::Int8 || dtype == DType::UInt8;
    const double range = is_byte && size.k < 30000 ? 256 : 7;
    const double least = dtype == DType::UInt8 ? 0 : -std::floor(range / 2);
    const auto draw = [&](const Shape& shape, uint64_t seed) {
      return (rand(shape, {}, Generator(seed)) * range).astype(DType::Int32) +
             static_cast<int>(least);
    };
    const Tensor left = draw({size.m, size.k}, 1), right = draw({size.k, size.n}, 2);
    a = left.astype(dtype);
    b = right.astype(dtype);
    std::mt19937 random(3);
    for (int64_t& weight : v_) weight = static_cast<int64_t>(random() % 1000) + 1;
    expected_ = times(left, times(right, v_));
  }

  testing::AssertionResult is(const Tensor& result) const {
    const std::vector<int64_t> actual = times(result, v_);
    for (int64_t row = 0; row < size_.m; ++row) {
      if (actual[row] != expected_[row])
        return testing::AssertionFailure() << "row " << row << " is wrong";
    }
    return testing::AssertionSuccess();
  }

  Tensor a, b;

 private:
  static std::vector<int64_t> times(const Tensor& matrix, const std::vector<int64_t>& vector) {
    const std::vector<int64_t> elements = matrix.to_vector<int64_t>();
    std::vector<int64_t> result(matrix.shape()[0]);
    const int64_t *element = elements.data(), *end = vector.data() + vector.size();
    for (int64_t& sum : result) {
      for (const int64_t* weight = vector.data(); weight != end; ++weight)
        sum += *element++ * *weight;
    }
    return result;
  }

  Size size_;
  std::vector<int64_t> v_, expected_;
};

Tensor column_major(const Tensor& x) { return matrix_transpose(contiguous(matrix_transpose(x))); }

class KernelRoutes : public testing::TestWithParam<std::tuple<Size, DType>> {
 protected:
  const Size size_ = std::get<0>(GetParam());
  const DType dtype_ = std::get<1>(GetParam());
  const DType sum_type_ = compute_type(dtype_);
  const CheckedGemm gemm_{size_, dtype_};
  const ScopedThreads threads_{3};
};

TEST_P(KernelRoutes, AreExactBareFusedAndPackedInAdvance) {
  const Tensor start = arange(0, size_.m * size_.n, 1, {.dtype = sum_type_});
  const Tensor residual = reshape(start, {size_.m, size_.n});
  for (const Tensor& a : {gemm_.a, column_major(gemm_.a)}) {
    for (const Tensor& b : {gemm_.b, column_major(gemm_.b)}) {
      SCOPED_TRACE(testing::Message() << "strides " << a.strides() << " and " << b.strides());
      EXPECT_TRUE(gemm_.is(gemm(a, b, {.out_dtype = sum_type_})));
      const Tensor out = residual + 0;
      gemm(a, b, {.residual = out, .out_dtype = sum_type_, .out = out});
      EXPECT_TRUE(gemm_.is(out - residual));
    }
  }
  GemmPlan plan(
      {.m = size_.m, .n = size_.n, .k = size_.k, .dtype = dtype_, .out_dtype = sum_type_});
  plan.pack_weight(gemm_.b);
  EXPECT_TRUE(gemm_.is(plan.run(gemm_.a))) << plan.sku().reason;
}

INSTANTIATE_TEST_SUITE_P(Sizes, KernelRoutes,
                         testing::Combine(testing::ValuesIn(kSizes),
                                          testing::Values(DType::Float64, DType::Float32,
                                                          DType::Float16, DType::BFloat16,
                                                          DType::Float8E4M3FN, DType::Int64,
                                                          DType::Int32, DType::Int8, DType::UInt8)),
                         [](const auto& info) {
                           return std::get<0>(info.param).name +
                                  ("_" + std::string(name(std::get<1>(info.param))));
                         });

TEST(KernelInPlace, ReadsNothingPastTheEndOfARow) {
  for (const DType dtype : {DType::Float32, DType::BFloat16}) {
    const auto before_nans = [&](const Tensor& x) {
      const Tensor nans = full({x.shape()[0], 3}, NAN, {.dtype = dtype});
      return slice(concat({x, nans}, 1), 1, 0, x.shape()[1]);
    };
    for (const int64_t k : {1, 33, 641}) {
      for (int64_t m = 1; m <= 34; ++m) {
        const CheckedGemm checked({"", m, 40 + m, k}, dtype);
        const Tensor b = matrix_transpose(before_nans(matrix_transpose(checked.b)));
        const Tensor result = gemm(before_nans(checked.a), b, {.out_dtype = DType::Float32});
        EXPECT_TRUE(checked.is(result)) << name(dtype) << ", " << m << " rows, k = " << k;
      }
    }
  }
}

TEST(KernelOfALayer, HasTheBitsOfSeparateOps) {
  using enum Activation;
  // The second is transposed, and both end within a vector.
  for (const Size& size : {Size{"tall", 45, 157, 24}, Size{"flat", 11, 301, 520}}) {
    for (const DType dtype : {DType::Float32, DType::BFloat16}) {
      const CheckedGemm operands(size, dtype);
      const Tensor a = operands.a / 16, b = column_major(operands.b);
      const Tensor bias = randn({size.n}, {.dtype = dtype}, Generator(4));
      const Tensor residual = randn({size.m, size.n}, {.dtype = dtype}, Generator(5));
      const Tensor z = gemm(a, b, {.out_dtype = DType::Float32}) + bias;
      for (const Activation activation : {None, Relu, Gelu, GeluTanh, Silu, Sigmoid, Tanh}) {
        const Tensor fused =
            gemm(a, b, {.bias = bias, .activation = activation, .residual = residual});
        const Tensor separate = (activate(activation, z) + residual).astype(dtype);
        EXPECT_EQ(fused.to_vector<float>(), separate.to_vector<float>())
            << size.name << ", " << name(dtype) << ", " << name(activation);
      }
      const Tensor skipped = fused_matmul(
          a, b, [&](Expr sum, Expr row, Expr skip) { return relu(sum + row + skip).astype(dtype); },
          bias, residual);
      EXPECT_EQ(skipped.to_vector<float>(), relu(z + residual).astype(dtype).to_vector<float>());
    }
  }
}

}  // namespace
}  // namespace tenfuse
