// Every kernel family but the GEMMs compiles for every generation of GPUs, with no GPU.

#include <gmock/gmock.h>

#include <future>

#include "cuda/programs.hpp"
#include "cuda/rows/indexing.hpp"
#include "cuda/rows/map.hpp"
#include "cuda/rows/map_list.hpp"
#include "cuda/rows/norm_gradients.hpp"
#include "cuda/rows/reduce.hpp"
#include "cuda/rows/rows.hpp"
#include "cuda/rows/scan.hpp"
#include "cuda/rows/sort.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/support.hpp"
#include "support/reference.hpp"

namespace tenfuse::test {
namespace {

using cuda::MapKernel;
using cuda::ReduceKernel;
using cuda::Reducer;
using cuda::RowKernel;
using cuda::RowOp;
using enum DType;

void expect_clean(const std::string& source, const std::string& architecture = "sm_90a") {
  const cuda::Cubin cubin = cuda::compile(source, architecture);
  EXPECT_THAT(cubin.image, testing::StartsWith("\177ELF"));
  EXPECT_GT(cubin.registers, 0) << cubin.log;
  EXPECT_EQ(cubin.spill_bytes, 0) << source << cubin.log;
  EXPECT_THAT(cubin.log, testing::Not(testing::ContainsRegex("warning|C75[0-9][0-9]"))) << source;
}

using Compile = NeedsNvrtc;

// Each link doubles the paths through the chain, which must not double the time to compile it.
TEST_F(Compile, SpellsEveryOpOnFloats) {
  auto [value, other] = operands<2>();
  for (const UnaryOp op : reference::float_ops<UnaryOp>()) value = value + unary(op, value);
  for (const BinaryOp op : reference::float_ops<BinaryOp>())
    value = value + binary(op, value, other);
  for (const DType dtype : {Float64, Float32, BFloat16}) {
    expect_clean(MapKernel{program_of({{value}}, {dtype, dtype})}.source());
  }
}

TEST_F(Compile, AQuotientIsApproximateOnlyWhereAnActivationHidesIt) {
  const Expr quotient = Expr::operand(0) / Expr::operand(1);
  const auto source = [](const Expr& value, DType dtype) {
    return MapKernel{program_of({{value}}, {dtype, dtype})}.source();
  };
  const auto is_approximate = testing::HasSubstr("divide_approximate");
  EXPECT_THAT(source(tanh(quotient), BFloat16), is_approximate);
  EXPECT_THAT(source(tanh(quotient), Float32), testing::Not(is_approximate));
  EXPECT_THAT(source(quotient, BFloat16), testing::Not(is_approximate));
  EXPECT_THAT(source(tanh(quotient) + floor(quotient), BFloat16), testing::Not(is_approximate));
  expect_clean(source(tanh(quotient), BFloat16));
}

TEST_F(Compile, SpellsEveryOpOnIntegers) {
  const auto [a, b] = operands<2>();
  Expr value = ~a + relu(sign(abs(-a)));
  for (const BinaryOp op : all<BinaryOp>()) {
    const bool gives_floats =
        op == BinaryOp::Divide || (op >= BinaryOp::Atan2 && op <= BinaryOp::NextAfter);
    if (!gives_floats) value = value + binary(op, a, b);
  }
  for (const DType dtype : {Int64, Int32}) {
    expect_clean(MapKernel{program_of({{value}}, {dtype, dtype})}.source());
  }
}

TEST_F(Compile, ReadsAndWritesEveryDTypeOnEveryGeneration) {
  const std::vector<DType> dtypes(kAllDTypes.begin(), kAllDTypes.end());
  Results results;
  for (int i = 0; i < std::ssize(dtypes); ++i) {
    results.push_back({Expr::operand((i + 5) % static_cast<int>(dtypes.size())), dtypes[i]});
  }
  const Program program = program_of(results, dtypes);
  for (const char* architecture : {"sm_80", "sm_89", "sm_90a"}) {
    expect_clean(MapKernel{program, 2, 1, true, ~0u}.source(), architecture);
  }
}

TEST_F(Compile, MapTakesPositionsNumbersAndRandomNumbersInEveryLayout) {
  using Kind = OperandType::Kind;
  const auto [x, key, position] = operands<3>();
  const Results results = {{where(random_uniform(key, position) < 0.5, x, 0)}};
  const std::vector<OperandType> types = {
      {Kind::Tensor, Float16}, {Kind::Number, Int64}, {Kind::Position, Int64}};
  const Program program = compile(results, types);
  expect_clean(MapKernel{program, 8, 2, true, ~0u}.source());
  expect_clean(MapKernel{program, 8, 1, true, 0, 1}.source());
  expect_clean(MapKernel{program, 8}.source());
}

TEST_F(Compile, MapSums) {
  expect_clean(MapKernel{product_with_sums(BFloat16), 8, 2, true, 0b111}.source());
  expect_clean(MapKernel{product_with_sums(Float64), 4}.source(), "sm_80");
}

TEST_F(Compile, MapRowSums) {
  const auto [x, y] = operands<2>();
  const Results results = {{x * y},
                           {x * x, Float32, ReduceAxis::Columns},
                           {y, Float32, ReduceAxis::Columns, ReduceOp::LogSumExp}};
  const Program program = program_of(results, {BFloat16, BFloat16});
  expect_clean(MapKernel{program, 8, 2, true, 0b111}.source());
  expect_clean(MapKernel{.program = program, .unroll = 4, .threads = 1024}.source(), "sm_80");
}

TEST_F(Compile, MapLists) {
  const auto [x, y, factor] = operands<3>();
  const std::vector<DType> dtypes = {BFloat16, Float32, Float32};
  const Program update = program_of({{x * factor - y, BFloat16}, {y + x}}, dtypes);
  expect_clean(cuda::MapListKernel{update, 4, 0b010}.source());
  const Program sums = program_of({{x * x, Float32, ReduceAxis::Columns}}, dtypes);
  expect_clean(cuda::MapListKernel{sums, 8}.source(), "sm_80");
}

TEST_F(Compile, NormGradients) {
  expect_clean(cuda::NormGradientsKernel{BFloat16, 256, false, true, true, false}.source());
  expect_clean(cuda::NormGradientsKernel{Float16, 512, true, true, true, true}.source(), "sm_80");
}

TEST_F(Compile, Reductions) {
  const ReduceKernel kernels[] = {
      {{Reducer::Sum, BFloat16, false, BFloat16}, 8, false},
      {{Reducer::Sum, Bool, false, Int64}, 8, true},
      {{Reducer::Max, Float8E4M3FN, false, Float8E4M3FN}},
      {{Reducer::Min, Int64, false, Int64}, 2, true},
      {{Reducer::Prod, Int8, false, Int64}, 8, false},
      {{Reducer::Argmax, Float16, false, Int64}, 8, true},
      {{Reducer::Argmax, Float64, true, Int64}},
      {{Reducer::Exponentials, Float32, true, Float32}},
      {{Reducer::Moments, Float64, true, Float64}},
  };
  for (const ReduceKernel& kernel : kernels) expect_clean(kernel.source());
  expect_clean(kernels[0].source(), "sm_80");
}

TEST_F(Compile, Softmax) {
  for (const bool backward : {false, true}) {
    expect_clean(RowKernel{RowOp::Softmax, BFloat16, backward, 8, backward ? 4 : 8}.source());
    expect_clean(RowKernel{RowOp::LogSoftmax, Float32, backward, 1, backward ? 16 : 32}.source());
    expect_clean(RowKernel{RowOp::Softmax, Float64, backward, 2, 4}.source(), "sm_80");
  }
}

TEST_F(Compile, Norms) {
  for (const bool backward : {false, true}) {
    expect_clean(RowKernel{RowOp::LayerNorm, BFloat16, backward, 8, backward ? 4 : 8}.source());
    expect_clean(RowKernel{RowOp::RmsNorm, Float32, backward, 1, 16}.source());
    expect_clean(RowKernel{RowOp::LayerNorm, Float64, backward, 2, backward ? 2 : 4}.source(),
                 "sm_80");
  }
}

TEST_F(Compile, ScansAndSorts) {
  expect_clean(cuda::scan_source(Float32, false));
  expect_clean(cuda::scan_source(Int64, true), "sm_80");
  expect_clean(cuda::sort_source(Float64));
  expect_clean(cuda::sort_source(Int32), "sm_80");
  expect_clean(cuda::radix_sort_source(Float32));
  expect_clean(cuda::radix_sort_source(Int64), "sm_80");
}

TEST_F(Compile, Indexing) {
  expect_clean(cuda::index_select_source(1), "sm_80");
  expect_clean(cuda::index_select_source(16));
  expect_clean(cuda::index_add_source(Float32));
  expect_clean(cuda::index_add_source(Int64), "sm_80");
  expect_clean(cuda::atomic_add_source(Int64));
  expect_clean(cuda::atomic_add_source(Int32), "sm_80");
}

TEST_F(Compile, ReportsASpill) {
  // A block of 1024 threads leaves each 64 registers.
  const cuda::Cubin cubin = cuda::compile(R"(
      extern "C" __global__ __launch_bounds__(1024) void hoard(volatile float* data) {
        float kept[100];
        _Pragma("unroll") for (int i = 0; i < 100; ++i) kept[i] = data[i];
        _Pragma("unroll") for (int i = 0; i < 100; ++i) data[i] = kept[99 - i];
      })",
                                          "sm_80");
  EXPECT_LE(cubin.registers, 64);
  EXPECT_GE(cubin.stack_bytes, 4 * (100 - 64));
  EXPECT_GE(cubin.spill_bytes, 2 * 4 * (100 - 64));
}

TEST_F(Compile, QuotesTheCompilersComplaint) {
  EXPECT_FAILS(BackendUnavailable, cuda::compile("int x = undeclared;", "sm_80"), "NVRTC",
               "undeclared");
  EXPECT_FAILS(BackendUnavailable, cuda::compile("", "sm_1"), "sm_1");
}

TEST_F(Compile, RefusesAGpuThatNvrtcDoesNotKnow) {
  for (const int known : {80, 86, 89, 90}) cuda::check_compiles_for({.compute_capability = known});
  const cuda::Hardware future{.name = "Z100", .compute_capability = 990};
  EXPECT_FAILS(BackendUnavailable, cuda::check_compiles_for(future), "Z100", "sm_990",
               cuda::compiler_name(), "pip install");
}

// A newer NVRTC that is found first would let the other tests pass for the wrong reason.
TEST_F(Compile, RunsUnderTheOldestNvrtcWhenAskedTo) {
  if (!platform::environment_variable("TENFUSE_TEST_OLDEST_NVRTC")) {
    GTEST_SKIP() << "for scripts/test-oldest-nvrtc.sh";
  }
  EXPECT_EQ(std::pair(cuda::nvrtc().major, cuda::nvrtc().minor), cuda::kOldestNvrtc);
}

TEST_F(Compile, GivesTheSameCubinOnSeveralThreadsAtOnce) {
  const auto image = [] { return cuda::compile(cuda::index_select_source(4), "sm_80").image; };
  auto other = std::async(std::launch::async, image);
  const std::string own = image();
  EXPECT_TRUE(own == other.get());
}

}  // namespace
}  // namespace tenfuse::test
