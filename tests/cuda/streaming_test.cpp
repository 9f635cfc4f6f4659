// The streaming kernels on quantized weights and on pairs. `gemm_kernels_test.cpp` has their dense
// tilings.

#include <gmock/gmock.h>

#include "core/fail.hpp"
#include "cuda/attention/rotate_and_cache.hpp"
#include "cuda/gemm/blocks.hpp"
#include "cuda/gemm/launch.hpp"
#include "cuda/gemm/select.hpp"
#include "cuda/gemm_cases.hpp"
#include "cuda/support.hpp"
#include "ops/core/copy.hpp"
#include "ops/core/launch.hpp"
#include "ops/nn/rotary.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

using enum QuantFormat;

struct Streamed {
  std::optional<QuantFormat> format;
  int64_t rows;
  DType dtype = DType::BFloat16;
  bool is_pair = false;
};

std::ostream& operator<<(std::ostream& stream, const Streamed& streamed) {
  return stream << (streamed.format ? name(*streamed.format) : "dense") << ' ' << streamed.dtype
                << ' ' << streamed.rows << (streamed.is_pair ? " pair" : "");
}

const std::vector<Streamed> kStreamed = {
    {{}, 1, DType::BFloat16, true},
    {{}, 1, DType::Float32, true},
    {Q4_0, 1},
    {Q4_K, 16, DType::Float16, true},
    {Q4_K, 64},
    {Q4_0, 300},
    {Q6_K, 130, DType::BFloat16, true},
    {Q5_0, 7, DType::Float16},
    {Q8_0, 30},
    {Q8_0, 257, DType::Float16},
    {MXFP4, 2},
    {Q4_K, 3, DType::Float32},
};

cuda::GemmProblem streamed_problem(const Streamed& streamed) {
  cuda::GemmProblem problem =
      problem_of({streamed.dtype, LayoutSku::Rcr, EpilogueCase::Layer, streamed.rows, 14336, 4096});
  problem.format = streamed.format;
  problem.is_pair = streamed.is_pair;
  return problem;
}

TEST(GemmSelect, FewRowsStreamAQuantizedWeightAndVeryManyDequantizeIt) {
  for (const cuda::Hardware* gpu : {&kH100, &kA100}) {
    for (const int64_t rows : {1, 16, 64}) {
      EXPECT_TRUE(cuda::select_streaming(streamed_problem({Q4_K, rows}), *gpu, {})) << rows;
    }
    EXPECT_FALSE(cuda::select_streaming(streamed_problem({Q4_K, 32768}), *gpu, {}));
  }
}

TEST(GemmSelect, BatchInvarianceKeepsTheOrderOfKAndTheTilesAlongAReducedRow) {
  for (const int64_t rows : {1, 16, 100, 8192}) {
    for (const EpilogueCase epilogue : {EpilogueCase::Layer, EpilogueCase::Statistics}) {
      const cuda::GemmProblem problem =
          problem_of({DType::BFloat16, LayoutSku::Rcr, epilogue, rows, 2048, 8192});
      for (const cuda::GemmConfig& config :
           cuda::gemm_candidates(problem, kH100, {.batch_invariant = true})) {
        EXPECT_EQ(config.splits, 1) << config;
        EXPECT_TRUE(!is_streaming(config.tiling.kernel) || config.tiling.depth == 256) << config;
        EXPECT_TRUE(epilogue == EpilogueCase::Layer || config.tiling.columns == 128) << config;
      }
    }
  }
}

TEST(GemmSelect, BatchInvarianceLeavesAKernelForAHeavyEpilogueThatReducesRows) {
  cuda::GemmProblem problem =
      problem_of({DType::BFloat16, LayoutSku::Rcr, EpilogueCase::Bare, 8, 101, 64});
  problem.epilogue = {.input_count = 6, .output_count = 1};
  problem.epilogue.storage[6].access = cuda::Access::OverColumns;
  EXPECT_EQ(cuda::select_gemm(problem, kH100, {.batch_invariant = true}).tiling.columns, 64);
}

using StreamingCompile = NeedsNvrtc;

TEST_F(StreamingCompile, TheChosenKernelsKeepToTheirRegisters) {
  in_parallel(kStreamed.size(), [&](size_t i) {
    const Streamed& streamed = kStreamed[i];
    const cuda::GemmProblem problem = streamed_problem(streamed);
    const GemmInstance small({streamed.dtype, LayoutSku::Rcr, EpilogueCase::Layer}, {});
    const cuda::GemmConfig config = cuda::select_gemm(problem, kH100, {});
    const cuda::Cubin cubin = cuda::compile(
        cuda::gemm_source(small.desc().program, problem, config).text(), kH100.architecture());
    EXPECT_EQ(cubin.spill_bytes + cubin.stack_bytes, 0) << streamed << ' ' << config << cubin.log;
    EXPECT_THAT(cubin.log, testing::Not(testing::ContainsRegex("warning|Performance Loss")));
  });
}

TEST_F(StreamingCompile, TheOtherKernelsOfDecodingCompile) {
  const std::vector<Operand> operands(4, ones({2}));
  for (const std::string& source :
       {cuda::dequantize_source(Q4_K, DType::BFloat16),
        cuda::rotate_and_cache_source(program_for(turning(DType::Float32), operands))}) {
    EXPECT_EQ(cuda::compile(source, kH100.architecture()).stack_bytes, 0) << source;
  }
}

TEST_F(StreamingCompile, WithoutContractionAProductAndASumStayApart) {
  const auto image_of = [](const char* value, bool contracts) {
    return cuda::compile(concat("extern \"C\" __global__ void f(float* x) { *x = ", value, "; }"),
                         "sm_90a", contracts)
        .image;
  };
  const auto is_fused = [&](bool contracts) {
    return image_of("x[0] * x[1] + x[2]", contracts) ==
           image_of("fmaf(x[0], x[1], x[2])", contracts);
  };
  EXPECT_TRUE(is_fused(true));
  EXPECT_FALSE(is_fused(false));
}

class GpuStreaming : public NeedsGpu, public testing::WithParamInterface<Streamed> {};

TEST_P(GpuStreaming, EveryTilingMatchesFloat64) {
  static auto* const context = new cuda::Context(0);
  const Streamed& streamed = GetParam();
  const bool has_short_blocks = !streamed.format || block_size(*streamed.format) == 32;
  const Shape shape = {streamed.rows, 275};
  const int64_t k = 2304 + (has_short_blocks ? 96 : 0);
  const Tensor a = randn({streamed.rows, k}).astype(streamed.dtype).to(kGpu);
  const Program& program =
      program_for(conversion_to(streamed.dtype), std::vector<Operand>(1), streamed.dtype);
  struct Side {
    Tensor b, output, expected;
    GemmArguments arguments;
    GemmDesc desc;
  };
  std::vector<Side> sides;
  for (int i = 0; i < (streamed.is_pair ? 2 : 1); ++i) {
    const Tensor dense = (randn({shape[1], k}) / 48).astype(streamed.dtype);
    const Tensor weight = streamed.format ? Tensor(quantize(dense, *streamed.format)) : dense;
    const Tensor values = streamed.format ? QuantizedTensor(weight).dequantize(a.dtype()) : dense;
    const Tensor b = matrix_transpose(weight.to(kGpu));
    const Tensor output = empty(shape, {streamed.dtype, kGpu});
    GemmArguments arguments("test", program, a, b, shape, std::vector<Operand>(1), {&output, 1});
    GemmDesc desc = arguments.desc({});
    if (streamed.format) desc.b = cuda::bytes_of(desc.b);
    sides.push_back({b, output,
                     linear(a.to(Device()).astype(DType::Float64), values.astype(DType::Float64)),
                     std::move(arguments), desc});
  }
  cuda::GemmProblem problem = cuda::describe(sides.back().desc);
  problem.format = streamed.format;
  problem.is_pair = streamed.is_pair;
  problem.exact_weights = true;
  std::vector<cuda::GemmConfig> configs = cuda::gemm_candidates(problem, context->hardware(), {});
  ASSERT_FALSE(configs.empty());
  const cuda::GemmConfig last = configs.back();
  std::erase_if(configs, [&](const auto& config) { return config.splits > 1 && config != last; });
  const auto launcher = [&](size_t i) {
    const cuda::Context::Scope scope(*context);
    return cuda::GemmLauncher(*context, program, problem, configs[i]);
  };
  in_parallel(configs.size(), launcher);

  const double rounding = streamed.dtype == DType::BFloat16 ? 0x1p-8 : 0x1p-11;
  for (size_t i = 0; i < configs.size(); ++i) {
    for (const Side& side : sides) assign(side.output, std::nan(""));
    const cuda::Context::Scope scope(*context);
    launcher(i).multiply(sides.back().desc, nullptr, {},
                         streamed.is_pair ? &sides[0].desc : nullptr);
    for (const Side& side : sides) {
      const Tensor error = abs(side.output.to(Device()).astype(DType::Float64) - side.expected);
      const Tensor bound =
          3e-5 + abs(side.expected) * (streamed.dtype == DType::Float32 ? 0 : rounding);
      EXPECT_TRUE(all(error <= bound).item<bool>()) << configs[i];
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuStreaming, testing::ValuesIn(kStreamed));

}  // namespace
}  // namespace tenfuse::test
