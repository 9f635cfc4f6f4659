// Bad input gets a typed error that names the op and what came.

#include <cmath>

#include "support/assertions.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

class Errors : public testing::Test {
 protected:
  const Tensor a = ones({2, 3});
  const Tensor b = ones({3, 4});
  const Tensor w = ones({4, 3});
  const Tensor bias = ones({4});
  const Tensor whole = ones({3, 3}, {DType::Int8});
  const Tensor index = asarray<int64_t>({0, 1});
};

TEST_F(Errors, Elementwise) {
  EXPECT_FAILS(BroadcastIncompatible, a + b, "add: ", "[2, 3]", "[3, 4]");
  EXPECT_FAILS(BroadcastIncompatible, a < b, "less: ");
  EXPECT_FAILS(BroadcastIncompatible, where(a > 0, a, b), "where: ");
  EXPECT_FAILS(BroadcastIncompatible, clip(a, b, 1), "clip: ");
  EXPECT_FAILS(DTypeMismatch, where(a, a, a), "where: ", "float32", "bool");
  EXPECT_FAILS(InvalidArgument, binary(BinaryOp::Add, Operand(1), Operand(2)), "add: ");
}

TEST_F(Errors, ANumberThatWouldWrapAround) {
  constexpr uint64_t kLarge = (uint64_t{1} << 63) + 5;
  EXPECT_FAILS(InvalidArgument, where(whole > 0, whole, 300), "where: ", "300", "int8");
  EXPECT_FAILS(InvalidArgument, clip(whole, 200, 300), "clip: ", "200", "int8");
  EXPECT_FAILS(InvalidArgument, where(index > 0, index, kLarge), "where: ", "9223372036854775813");
  EXPECT_FAILS(InvalidArgument, a * kLarge, "multiply: ", "int64");
  EXPECT_FAILS(InvalidArgument, full({2}, kLarge, {DType::Float32}), "full: ", "int64");
}

TEST_F(Errors, EachGemmNamesItselfAndTheShapesItWasGiven) {
  EXPECT_FAILS(ShapeMismatch, matmul(a, a), "matmul: ", "[2, 3]", "3 rows");
  EXPECT_FAILS(ShapeMismatch, matmul_bt(a, b), "matmul_bt: ", "[2, 3]", "[3, 4]");
  EXPECT_FAILS(ShapeMismatch, matmul_at(a, b), "matmul_at: ", "[2, 3]", "[3, 4]");
  EXPECT_FAILS(ShapeMismatch, matmul_bias(a, w, bias), "matmul_bias: ");
  EXPECT_FAILS(ShapeMismatch, linear(a, b), "linear: ", "[2, 3]", "[3, 4]");
  EXPECT_FAILS(ShapeMismatch, matmul(ones({}), a), "matmul: ");
  EXPECT_FAILS(BroadcastIncompatible, matmul(ones({2, 2, 3}), ones({5, 3, 4})), "matmul: ");
}

TEST_F(Errors, GemmsCheckTheirDTypes) {
  EXPECT_FAILS(DTypeMismatch, matmul(a, b.astype(DType::Float16)), "matmul: ", "float32",
               "float16");
  EXPECT_FAILS(DTypeMismatch, matmul(a > 0, b > 0), "matmul: ", "bool");
  EXPECT_FAILS(DTypeMismatch, matmul_bias(whole, whole, ones({3})), "matmul_bias: ", "float32");
  EXPECT_FAILS(DTypeMismatch, gemm(whole, whole, {.activation = Activation::Gelu}), "gelu",
               "out_dtype");
  EXPECT_FAILS(DTypeMismatch, gemm(whole, whole, {.alpha = 0.5}), "gemm: ", "out_dtype");
}

TEST_F(Errors, GemmsCheckTheirEpilogue) {
  EXPECT_FAILS(BroadcastIncompatible, matmul_bias(a, b, ones({2})), "matmul_bias: ", "[2]");
  EXPECT_FAILS(BroadcastIncompatible, matmul_bias_residual(a, b, bias, ones({5, 2, 4})),
               "[5, 2, 4]");
  EXPECT_FAILS(BroadcastIncompatible, gemm(a, b, {.beta = 1, .c = a}), "gemm: ", "[2, 3]");
  EXPECT_FAILS(InvalidArgument, gemm(a, b, {.beta = 1}), "gemm: ", "beta");
  EXPECT_FAILS(ShapeMismatch, matmul_bias_activation_bwd(a, a, b, bias, Activation::Relu),
               "[2, 4]");
}

TEST_F(Errors, GemmChecksOut) {
  EXPECT_FAILS(ShapeMismatch, gemm(a, b, {.out = ones({4, 2})}), "gemm: ", "[4, 2]", "[2, 4]");
  EXPECT_FAILS(InvalidArgument, gemm(a, b, {.out = broadcast_to(bias, {2, 4})}), "gemm: ");
  EXPECT_FAILS(DTypeMismatch, gemm(a, b, {.out_dtype = DType::Float16, .out = ones({2, 4})}),
               "gemm: ");
}

TEST_F(Errors, Mlps) {
  EXPECT_FAILS(ShapeMismatch, mlp(a, b, {}, w, {}, Activation::Relu), "mlp: ", "[3, 4]");
  EXPECT_FAILS(ShapeMismatch, mlp(a, w, bias, w, {}, Activation::Relu), "mlp: ", "[4, 3]");
  EXPECT_FAILS(ShapeMismatch, mlp(a, w, bias, b, bias, Activation::Relu), "mlp: ", "bias");
  EXPECT_FAILS(ShapeMismatch, gated_mlp(a, w, ones({1, 3}), b), "gated_mlp: ", "[1, 3]");
  EXPECT_FAILS(DTypeMismatch, gated_mlp(a, w, w, b.astype(DType::Float16)), "gated_mlp: ");
  EXPECT_FAILS(DTypeMismatch, gated_mlp(whole, whole, whole, whole), "gated_mlp: ");
}

TEST_F(Errors, Reductions) {
  EXPECT_FAILS(InvalidArgument, sum(a, 2), "sum: ", "2");
  EXPECT_FAILS(InvalidArgument, mean(a, {1, -1}), "mean: ");
  EXPECT_FAILS(InvalidArgument, max(empty({0, 3}), 0), "max: ", "[0, 3]");
  EXPECT_FAILS(InvalidArgument, min(empty({0})), "min: ");
  EXPECT_FAILS(InvalidArgument, argmax(empty({3, 0}), 1), "argmax: ");
  EXPECT_FAILS(InvalidArgument, argmax(a, -3), "argmax: ", "-3");
  EXPECT_FAILS(DTypeMismatch, mean(whole), "mean: ", "int8");
}

TEST_F(Errors, SoftmaxAndLoss) {
  EXPECT_FAILS(InvalidArgument, softmax(a, 2), "softmax: ");
  EXPECT_FAILS(DTypeMismatch, log_softmax(whole), "log_softmax: ", "int8");
  EXPECT_FAILS(DTypeMismatch, softmax(a.astype(DType::Float8E5M2)), "softmax: ");
  EXPECT_FAILS(ShapeMismatch, softmax_bwd(a, b), "softmax_bwd: ", "[2, 3]", "[3, 4]");
  EXPECT_FAILS(DTypeMismatch, softmax_bwd(a, a.astype(DType::Float16)), "softmax_bwd: ");
  EXPECT_FAILS(ShapeMismatch, cross_entropy(b, index), "cross_entropy: ", "[3, 4]", "[2]");
  EXPECT_FAILS(DTypeMismatch, cross_entropy(a, ones({2})), "cross_entropy: ", "float32");
  EXPECT_FAILS(IndexOutOfRange, cross_entropy(a, -index), "cross_entropy: ", "-1");
  EXPECT_FAILS(IndexOutOfRange, cross_entropy(empty({2, 0}), index), "cross_entropy: ");
}

TEST_F(Errors, Indexing) {
  EXPECT_FAILS(InvalidArgument, index_select(a, 2, index), "index_select: ");
  EXPECT_FAILS(DTypeMismatch, index_select(a, 0, bias), "index_select: ", "float32");
  EXPECT_FAILS(ShapeMismatch, index_select(a, 0, reshape(index, {1, 2})),
               "index_select: ", "[1, 2]");
  EXPECT_FAILS(IndexOutOfRange, index_select(a, 0, index + 6), "index_select: ", "6");
  EXPECT_FAILS(IndexOutOfRange, index_select(empty({0, 3}), 0, index), "index_select: ");
  EXPECT_FAILS(IndexOutOfRange, index_add(empty({0, 3}), 0, index, a), "index_add: ");
  EXPECT_FAILS(ShapeMismatch, index_add(a, 0, index, w), "index_add: ", "[4, 3]");
  EXPECT_FAILS(DTypeMismatch, index_add(a, 0, index, a.astype(DType::Float64)), "index_add: ");
}

TEST_F(Errors, CreationAndSettings) {
  EXPECT_FAILS(InvalidArgument, zeros({2, -1}), "[2, -1]");
  EXPECT_FAILS(DTypeMismatch, randn({2}, {DType::Int32}), "randn: ", "int32");
  EXPECT_FAILS(InvalidArgument, randperm(-1), "-1");
  EXPECT_FAILS(DTypeMismatch, randperm(129, {DType::Int8}), "randperm: ", "int8");
  EXPECT_FAILS(DTypeMismatch, randperm(259, {DType::BFloat16}), "randperm: ", "bfloat16");
  EXPECT_FAILS(InvalidArgument, set_num_threads(0), "set_num_threads: ");
}

TEST_F(Errors, AFillingNumberMustFitAnIntegerDType) {
  EXPECT_FAILS(InvalidArgument, full({2}, 128, {DType::Int8}), "full: ", "128", "int8");
  EXPECT_FAILS(InvalidArgument, full({2}, -1, {DType::UInt8}), "full: ", "-1", "uint8");
  EXPECT_FAILS(InvalidArgument, full({2}, 1e19, {DType::Int64}), "full: ", "int64");
  EXPECT_FAILS(InvalidArgument, assign(whole, 300.0), "assign: ", "300", "int8");
  EXPECT_FAILS(InvalidArgument, assign(index, NAN), "assign: ", "nan", "int64");
  EXPECT_EQ(full({}, -128.9, {DType::Int8}).item(), -128);
  EXPECT_EQ(full({}, INT64_MAX).item<int64_t>(), INT64_MAX);
}

TEST_F(Errors, Plans) {
  const GemmPlan plan({.m = 2, .n = 4, .k = 3, .epilogue = EpilogueKind::Bias});
  EXPECT_FAILS(ShapeMismatch, plan.run(w, b, {bias}), "[4, 3]", "[2, 3]");
  EXPECT_FAILS(ShapeMismatch, plan.run(a, b, {a}), "[2, 3]", "[4]");
  EXPECT_FAILS(DTypeMismatch, plan.run(a.astype(DType::Float16), b, {bias}), "float16");
  EXPECT_FAILS(InvalidArgument, plan.run(a, b));
  EXPECT_FAILS(InvalidArgument, plan.run(a, {}, {bias}));
  EXPECT_FAILS(InvalidArgument,
               plan.run(GemmPointers{.a = a.data(), .b = b.data(), .operands = {bias.data()}}));
  EXPECT_FAILS(InvalidArgument, GemmPlan({.m = -1, .n = 4, .k = 3}));
  EXPECT_FAILS(InvalidArgument,
               GemmPlan({.m = 2, .n = 4, .k = 3, .epilogue = EpilogueKind::Custom}));
  EXPECT_FAILS(InvalidArgument, GemmPlan({.m = 2, .n = 4, .k = 3}, {.arch = ArchSku::Sm90a}),
               "Sm90a");
  EXPECT_FAILS(DTypeMismatch, GemmPlan({.m = 2, .n = 4, .k = 3, .dtype = DType::Bool}), "bool");
}

}  // namespace
}  // namespace tenfuse::test
