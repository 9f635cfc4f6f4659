#include <gmock/gmock.h>

#include "core/arithmetic.hpp"
#include "cuda/gemm/select.hpp"
#include "cuda/gemm/tiles.hpp"
#include "cuda/gemm_cases.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

using cuda::Access;
using cuda::GemmConfig;
using cuda::GemmKernel;
using cuda::GemmProblem;
using cuda::GemmRules;
using cuda::Hardware;
using testing::HasSubstr;
using enum DType;
using enum EpilogueCase;
using enum LayoutSku;

GemmConfig choose(const GemmCase& gemm, const Hardware& gpu, const GemmRules& rules = {}) {
  return cuda::select_gemm(problem_of(gemm), gpu, rules);
}

KernelChoice explain(const GemmCase& gemm, const Hardware& gpu, const GemmRules& rules = {}) {
  return cuda::explain_gemm(problem_of(gemm), gpu, rules);
}

GemmCase cube(DType dtype, LayoutSku layout = Rcr) {
  return {dtype, layout, Bare, 4096, 4096, 4096};
}

TEST(GemmSelect, EachGpuGetsItsOwnFamily) {
  EXPECT_EQ(explain(cube(BFloat16), kH100).arch, ArchSku::Sm90a);
  EXPECT_EQ(explain(cube(Float8E4M3FN), kH100).target, "sm90a");
  for (const Hardware& gpu : {kA100, kL4, kRtx4090, kRtx5090}) {
    EXPECT_EQ(explain(cube(BFloat16), gpu).arch, ArchSku::Sm80) << gpu.name;
    EXPECT_EQ(choose(cube(BFloat16), gpu).tiling.kernel, GemmKernel::WarpMma) << gpu.name;
    EXPECT_EQ(explain(cube(Float8E4M3FN), gpu).arch,
              gpu.compute_capability >= 89 ? ArchSku::Sm89 : ArchSku::Sm80)
        << gpu.name;
  }
  EXPECT_EQ(choose(cube(Float8E4M3FN), kA100).tiling.kernel, GemmKernel::RegisterTiled);
  EXPECT_EQ(choose(cube(Float64), kH100).tiling.kernel, GemmKernel::WarpMma);
  EXPECT_EQ(choose(cube(Int32), kH100).tiling.kernel, GemmKernel::RegisterTiled);
}

TEST(GemmSelect, Float32StaysOffTheTensorCoresUnlessTf32IsAllowed) {
  const GemmRules tf32{.preference = {.allow_tf32 = true}};
  EXPECT_EQ(choose(cube(Float32), kH100).tiling.kernel, GemmKernel::RegisterTiled);
  EXPECT_THAT(explain(cube(Float32), kH100).reason, HasSubstr("TF32"));
  EXPECT_EQ(choose(cube(Float32), kH100, tf32).tiling.kernel, GemmKernel::WarpgroupMma);
  EXPECT_EQ(choose(cube(Float32, Rrr), kH100, tf32).tiling.kernel, GemmKernel::WarpMma);
  EXPECT_THAT(explain(cube(Float32, Rrr), kH100, tf32).reason, HasSubstr("only in the Rcr layout"));
}

TEST(GemmSelect, TheCeilingLowersTheFamilyAndAPinOverridesIt) {
  EXPECT_EQ(explain(cube(BFloat16), kH100, {.ceiling = ArchSku::Sm89}).arch, ArchSku::Sm80);
  EXPECT_THAT(explain(cube(BFloat16), kH100, {.ceiling = ArchSku::Sm89}).reason,
              HasSubstr("TENFUSE_CUDA_ARCH"));
  EXPECT_EQ(explain(cube(Float8E5M2), kH100, {.ceiling = ArchSku::Sm89}).arch, ArchSku::Sm89);
  EXPECT_EQ(choose(cube(Float8E5M2), kH100, {.ceiling = ArchSku::Sm80}).tiling.kernel,
            GemmKernel::RegisterTiled);
  EXPECT_EQ(explain(cube(BFloat16), kH100, {{ArchSku::Sm90a}, ArchSku::Sm80}).arch, ArchSku::Sm90a);
  EXPECT_EQ(choose(cube(BFloat16), kH100, {{ArchSku::Sm80}}).tiling.kernel, GemmKernel::WarpMma);
}

TEST(GemmSelect, APinThatCannotServeSaysWhy) {
  const GemmRules hopper{{ArchSku::Sm90a}};
  EXPECT_FAILS(InvalidArgument, choose(cube(BFloat16), kA100, hopper), "gemm: ", "sm90a", "A100");
  EXPECT_FAILS(InvalidArgument, choose(cube(BFloat16), kRtx5090, hopper), "sm_120");
  EXPECT_FAILS(InvalidArgument, choose(cube(Float16), kA100, {{ArchSku::Sm89}}), "sm89");
  EXPECT_FAILS(InvalidArgument, choose(cube(Float64), kH100, hopper), "float64");
  EXPECT_FAILS(InvalidArgument, choose(cube(Int8, Rrr), kH100, hopper), "Rcr");
  EXPECT_FAILS(InvalidArgument, choose({.k = 0}, kH100, hopper), "K is 0");
}

TEST(GemmSelect, WhatTmaCannotAddressTakesTheSm80Kernel) {
  const GemmInstance odd({.m = 33, .n = 48, .k = 35}, {});
  const KernelChoice choice = cuda::explain_gemm(cuda::describe(odd.desc()), kH100, {});
  EXPECT_EQ(choice.arch, ArchSku::Sm80);
  EXPECT_THAT(choice.reason, HasSubstr("TMA cannot address a"));
  EXPECT_EQ(explain({.batch = {2, 2, 2}}, kH100).arch, ArchSku::Sm80);
  EXPECT_EQ(explain({.m = int64_t{1} << 32}, kH100).arch, ArchSku::Sm80);
}

// A GEMM in the Rcr layout whose lines are made of single 16-bit elements.
GemmProblem odd_problem(int64_t m, int64_t n, int64_t k) {
  GemmProblem problem = cuda::describe(GemmInstance({.k = 35}, {}).desc());
  problem.m = m;
  problem.n = n;
  problem.k = k;
  return problem;
}

TEST(GemmSelect, ALargeGemmCopiesTheOperandsThatAreMisaligned) {
  GemmProblem problem = odd_problem(4096, 4096, 4093);
  EXPECT_THAT(cuda::explain_gemm(problem, kH100, {}).reason,
              testing::AllOf(HasSubstr("wgmma"), HasSubstr("aligned copy of a and of b")));
  problem.a = {};
  for (const Hardware& gpu : {kA100, kRtx4090, kH100}) {
    EXPECT_EQ(cuda::select_gemm(problem, gpu, {}).copied, (cuda::CopiedOperands{.b = true}))
        << gpu.name;
    EXPECT_FALSE(choose(cube(BFloat16), gpu).copied.any()) << gpu.name;
  }
}

TEST(GemmSelect, NothingIsCopiedForASmallGemmOrPastAGibibyte) {
  for (const Hardware& gpu : {kA100, kH100}) {
    EXPECT_FALSE(cuda::select_gemm(odd_problem(64, 64, 35), gpu, {}).copied.any());
    EXPECT_TRUE(cuda::select_gemm(odd_problem(1 << 14, 1 << 14, 16'001), gpu, {}).copied.any());
    EXPECT_FALSE(cuda::select_gemm(odd_problem(1 << 14, 1 << 14, 16'401), gpu, {}).copied.any());
  }
}

TEST(GemmSelect, OnlyFewTilesWithALongKAreSplit) {
  for (const Hardware& gpu : {kA100, kL4, kRtx4090, kH100, kRtx5090}) {
    for (const DType dtype : {BFloat16, Float32}) {
      EXPECT_GT(choose({dtype, Crr, Bare, 128, 256, 1 << 18}, gpu).splits, 1) << gpu.name;
      EXPECT_EQ(choose({dtype, Crr, Bare, 8192, 8192, 4096}, gpu).splits, 1) << gpu.name;
      EXPECT_EQ(choose({dtype, Crr, Bare, 128, 256, 64}, gpu).splits, 1) << gpu.name;
    }
  }
}

TEST(GemmSelect, AShortGemmKeepsMostMultiprocessorsBusy) {
  const GemmCase decoding{BFloat16, Rcr, Bare, 16, 4096, 4096};
  for (const Hardware& gpu : {kA100, kRtx4090, kH100}) {
    const GemmConfig config = choose(decoding, gpu);
    EXPECT_GT(tile_count(problem_of(decoding), config.tiling) * config.splits,
              gpu.multiprocessors / 2)
        << gpu.name << ": " << config;
  }
}

TEST(GemmSelect, AHeavyEpilogueOnHopperPingPongs) {
  EXPECT_TRUE(choose({BFloat16, Rcr, Layer, 8192, 3072, 768}, kH100).tiling.ping_pong);
  EXPECT_TRUE(choose({BFloat16, Rrr, Gradient, 8192, 3072, 768}, kH100).tiling.ping_pong);
}

TEST(GemmSelect, RowsOffTheCacheLinesGetTheTileWithFewerLoads) {
  const auto lines_per_gemm = [](int64_t k) {
    const cuda::Tiling tiling = choose({BFloat16, Rcr, Bare, 8192, 1024, k}, kH100).tiling;
    return 1. / (tiling.columns * tiling.cluster_across) + 1. / (tiling.rows * tiling.cluster_down);
  };
  EXPECT_LT(lines_per_gemm(520), lines_per_gemm(512));
}

void expect_candidates_fit(const GemmProblem& problem, const Hardware& gpu, bool allow_tf32) {
  const std::vector<GemmConfig> candidates =
      cuda::gemm_candidates(problem, gpu, {{.allow_tf32 = allow_tf32}});
  ASSERT_FALSE(candidates.empty());
  for (const GemmConfig& config : candidates) {
    ASSERT_LE(shared_bytes(config.problem_for_tiling(problem), config.tiling),
              gpu.shared_bytes_per_block)
        << config;
    ASSERT_LE(config.blocks, gpu.multiprocessors) << config;
    ASSERT_EQ(config.blocks % config.tiling.cluster_size(), 0) << config;
    if (config.splits > 1) {
      ASSERT_EQ(ceil_div(problem.k, config.k_span(problem.k)), config.splits) << config;
    }
  }
}

TEST(GemmSelect, EveryCandidateFitsItsGpuAndEverySplitHasWork) {
  Inputs random;
  const auto size = [&] { return 1 + random.below(int64_t{2} << random.below(17)); };
  for (int trial = 0; trial < 300; ++trial) {
    const GemmCase gemm{.dtype = kAllDTypes[random.below(kAllDTypes.size() - 1)],
                        .layout = static_cast<LayoutSku>(random.below(4)),
                        .epilogue = static_cast<EpilogueCase>(random.below(6)),
                        .m = size(),
                        .n = size(),
                        .k = size()};
    const GemmProblem problem = problem_of(gemm);
    for (const Hardware& gpu : {kA100, kL4, kRtx4090, kH100, kRtx5090}) {
      SCOPED_TRACE(testing::Message() << gpu.name << ' ' << gemm);
      expect_candidates_fit(problem, gpu, trial % 2 == 0);
    }
  }
}

TEST(GemmSelect, NoClusterIsLargerThanTheGpu) {
  Hardware gpu = kH100;
  for (gpu.multiprocessors = 1; gpu.multiprocessors < 6; ++gpu.multiprocessors)
    expect_candidates_fit(problem_of(cube(BFloat16)), gpu, false);
}

TEST(GemmSelect, TheLargestEpilogueStillHasAKernel) {
  for (const DType dtype : {BFloat16, Float32, Float64}) {
    GemmProblem problem = problem_of(cube(BFloat16));
    problem.epilogue = {
        .instructions = 5000, .input_count = kMaxInputs, .output_count = kMaxOutputs};
    problem.epilogue.storage.fill({Access::Dense, dtype});
    for (const Hardware& gpu : {kL4, kH100}) expect_candidates_fit(problem, gpu, false);
  }
}

// The layout of `a` in a GEMM with a dense `b`.
cuda::OperandLayout layout_of(const Tensor& a) {
  const GemmInstance dense({.m = a.shape()[0], .k = a.shape()[1]}, {});
  GemmDesc desc = dense.desc();
  desc.a = {a.storage().get(), a.byte_offset(), a.dtype(), a.shape(), a.strides()};
  return cuda::describe(desc).a;
}

TEST(GemmProblem, CopiesAreAsWideAsEveryLineAllows) {
  Inputs inputs(BFloat16);
  const auto layout = [&](int64_t k, Layout how, Pitch pitch = Pitch::Tight) {
    return layout_of(inputs.normal({24, k}, {.layout = how, .pitch = pitch}));
  };
  using Expected = cuda::OperandLayout;
  EXPECT_EQ(layout(40, Layout::Dense), (Expected{true, true, 16, true}));
  EXPECT_EQ(layout(35, Layout::Transposed), (Expected{false, true, 16, true}));
  EXPECT_EQ(layout(36, Layout::Dense), (Expected{true, true, 8, false}));
  EXPECT_EQ(layout(34, Layout::Dense), (Expected{true, true, 4, false}));
  EXPECT_EQ(layout(40, Layout::Dense, Pitch::Odd), (Expected{true, true, 2, false}));
  EXPECT_EQ(layout(35, Layout::Dense, Pitch::Aligned), (Expected{true, true, 2, true}));
  EXPECT_EQ(layout(40, Layout::Offset), (Expected{true, true, 2, false}));
  EXPECT_EQ(layout(40, Layout::Stepped), (Expected{true, false, 2, false}));
  EXPECT_EQ(layout(40, Layout::Reversed), (Expected{true, false, 2, false}));
  EXPECT_EQ(layout(40, Layout::Broadcast), (Expected{true, true, 16, false}));
}

}  // namespace
}  // namespace tenfuse::test
