// The choice of attention kernels, and their compilation. Their results are checked through the
// ops, as every backend's are.

#include <gmock/gmock.h>

#include "cuda/attention/launch.hpp"
#include "cuda/attention/source.hpp"
#include "cuda/gemm_cases.hpp"
#include "cuda/programs.hpp"
#include "cuda/support.hpp"

namespace tenfuse::test {
namespace {

using cuda::AttentionPass;
using cuda::AttentionProblem;
using cuda::AttentionTiling;
using cuda::Hardware;
using enum AttentionPass;
using enum DType;

std::vector<AttentionPass> passes_of(const AttentionProblem& problem) {
  if (cuda::fits_key_and_value_gradients(problem)) {
    return {Forward, QueryGradient, KeyValueGradient};
  }
  return {Forward, QueryGradient, KeyGradient, ValueGradient};
}

AttentionTiling select(const AttentionProblem& problem, AttentionPass pass, const Hardware& gpu) {
  return cuda::select_attention(problem, pass, gpu, ArchSku::Sm90a);
}

TEST(AttentionSelect, EveryWidthFitsEveryGpuAndBackwardTakesForwardsFamily) {
  for (const Hardware* gpu : {&kA100, &kL4, &kH100, &kRtx5090}) {
    for (const DType dtype : {BFloat16, Float32}) {
      for (const int64_t queries : {1, 16, 17, 4096}) {
        for (int64_t width = 8; width <= 256; width += 8) {
          for (const int64_t value_width : {int64_t{8}, width, int64_t{256}}) {
            const AttentionProblem problem{dtype, width, value_width, queries, 4};
            for (const AttentionPass pass : passes_of(problem)) {
              const AttentionTiling tiling = select(problem, pass, *gpu);
              ASSERT_LE(cuda::shared_bytes(dtype, tiling), gpu->shared_bytes_per_block);
              ASSERT_GE(std::min(tiling.rows, tiling.columns), tiling.is_sm90 ? 32 : 16);
              ASSERT_EQ(tiling.is_sm90, select(problem, Forward, *gpu).is_sm90);
            }
          }
        }
      }
    }
  }
}

TEST(AttentionSelect, OnlyHalfPrecisionWithManyQueriesTakesHoppersKernel) {
  EXPECT_TRUE(select({BFloat16, 64, 64, 1024}, Forward, kH100).is_sm90);
  EXPECT_FALSE(select({Float32, 64, 64, 1024}, Forward, kH100).is_sm90);
  EXPECT_FALSE(select({BFloat16, 64, 64, 1024}, Forward, kA100).is_sm90);
  EXPECT_FALSE(
      cuda::select_attention({BFloat16, 64, 64, 1024}, Forward, kH100, ArchSku::Sm80).is_sm90);
  EXPECT_TRUE(select({BFloat16, 64, 64, 1}, Forward, kH100).folded);
}

// A soft cap with a slope for each head, within a window.
class CappedWindow {
 public:
  void attach(AttentionDesc& desc, AttentionPass pass) const {
    using enum OperandType::Kind;
    const auto [score, slope, query, key, number] = operands<5>();
    const std::vector<OperandType> types = {{Accumulator, Float32},
                                            {Tensor, Float32},
                                            {Position, Int64},
                                            {Position, Int64},
                                            {Number, Int64}};
    const Expr capped = tanh(score / number);
    Results results = {{number * capped + slope * (key - query), Float32}};
    if (pass != Forward) results.push_back({1 - capped * capped, Float32});
    desc.score_mod = bind(compile(results, types), score_views_);
    desc.mask_mod = bind(compile(Results{{query - key < number, Bool}}, types), mask_views_);
  }

 private:
  static ScoreProgram bind(const Program& program, std::vector<View>& views) {
    const Strides strides[] = {{0, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 1}};
    views.clear();
    for (const ProgramArgument& input : program.inputs()) {
      views.push_back({.strides = strides[input.operand]});
    }
    return {program, views};
  }

  mutable std::vector<View> score_views_, mask_views_;
};

struct AttentionTarget {
  const Hardware* gpu;
  AttentionProblem problem;
};

// A spill slows a main loop by more than any tuning wins back, and so does ptxas when it finds that
// it must wait for each `wgmma` in turn.
void expect_compile_cleanly(const std::vector<AttentionTarget>& targets, bool may_spill = false) {
  std::vector<std::pair<std::string, const Hardware*>> sources;
  for (const auto& [gpu, problem] : targets) {
    for (const AttentionPass pass : passes_of(problem)) {
      AttentionDesc desc{.query = {.dtype = problem.dtype}};
      const CappedWindow functions;
      if (problem.has_score_mod) functions.attach(desc, pass);
      sources.emplace_back(cuda::attention_source(desc, select(problem, pass, *gpu)), gpu);
    }
  }
  in_parallel(sources.size(), [&](size_t i) {
    const auto& [source, gpu] = sources[i];
    const cuda::Cubin cubin = cuda::compile(source, gpu->architecture());
    EXPECT_TRUE(may_spill || cubin.spill_bytes + cubin.stack_bytes == 0) << cubin.log << source;
    EXPECT_THAT(cubin.log, testing::Not(testing::ContainsRegex("warning|C75[0-9][0-9]"))) << source;
  });
}

using AttentionCompile = NeedsNvrtc;

TEST_F(AttentionCompile, TheCommonKernelsKeepToTheirRegisters) {
  expect_compile_cleanly({{&kH100, {BFloat16, 128, 128, 4096}},
                          {&kH100, {Float16, 64, 64, 4096, 1, true, true}},
                          {&kA100, {BFloat16, 64, 64, 1, 4}}});
  for (const char* helper : {"prepare", "reduce_splits", "zero"}) {
    const std::string source = cuda::attention_helper_source(helper, BFloat16);
    EXPECT_EQ(cuda::compile(source, "sm_80").stack_bytes, 0) << source;
  }
}

// NVRTC 12.1 spills two registers of dQ's kernel under a score function.
TEST_F(AttentionCompile, TheOldestNvrtcOverlapsHoppersWgmmas) {
  if (!platform::environment_variable("TENFUSE_TEST_OLDEST_NVRTC")) {
    GTEST_SKIP() << "for scripts/test-oldest-nvrtc.sh";
  }
  expect_compile_cleanly({{&kH100, {BFloat16, 128, 128, 4096}}});
  expect_compile_cleanly({{&kH100, {Float16, 64, 64, 4096, 1, true, true}}}, /*may_spill=*/true);
}

TEST_F(AttentionCompile, EveryFamilyAndWidthKeepsToItsRegisters) {
  if (!platform::environment_variable("TENFUSE_TEST_FULL")) {
    GTEST_SKIP() << "takes a minute; for make test-full";
  }
  std::vector<AttentionTarget> targets;
  for (const int64_t width : {32, 80, 128, 192, 256}) {
    targets.push_back({&kH100, {BFloat16, width, width, 4096}});
    targets.push_back({&kA100, {Float16, width, width, 4096}});
    targets.push_back({&kL4, {Float32, width, width, 4096}});
  }
  expect_compile_cleanly(targets);
}

}  // namespace
}  // namespace tenfuse::test
