#include <gtest/gtest.h>

#include "cpu/threads.hpp"
#include "support/attention_kernels.hpp"
#include "tenfuse/error.hpp"

namespace tenfuse::test {
namespace {

using Mask = AttentionCase::Mask;

class AttentionKernel : public testing::TestWithParam<DType> {
 protected:
  static AssertionResult passes(AttentionCase problem) {
    problem.dtype = GetParam();
    return attention_matches(problem);
  }
};

INSTANTIATE_TEST_SUITE_P(, AttentionKernel,
                         testing::Values(DType::Float32, DType::Float16, DType::BFloat16),
                         [](const auto& each) { return std::string(name(each.param)); });

TEST_P(AttentionKernel, RaggedLengthsAndWidths) {
  EXPECT_TRUE(passes({}));
  EXPECT_TRUE(passes({.batch = 2, .queries = 197, .keys = 131, .width = 7, .value_width = 81}));
  EXPECT_TRUE(passes({.queries = 35, .keys = 129, .width = 256, .value_width = 1}));
}

TEST_P(AttentionKernel, CausalGroupsOverSeveralRoundsOfBackward) {
  EXPECT_TRUE(passes({.heads = 2, .queries = 530, .keys = 530, .width = 8, .causal = true}));
  EXPECT_TRUE(passes({.queries = 300, .keys = 140, .causal = true, .grad_lse = true}));
}

TEST_P(AttentionKernel, RangesAndOffsets) {
  EXPECT_TRUE(passes({.batch = 4,
                      .queries = 150,
                      .keys = 300,
                      .causal = true,
                      .kv_start = {0, 37, 300, 5},
                      .kv_length = {300, 200, 0, 131},
                      .q_offset = {-40, 61, 0, 1e18}}));
}

TEST_P(AttentionKernel, FewQueriesAgainstSplitKeys) {
  // Dot products; the same with packed values; and a tile of several heads.
  for (const auto& [queries, width] : {std::pair(1, 64), {2, 21}, {9, 32}}) {
    EXPECT_TRUE(passes({.batch = 3,
                        .heads = 8,
                        .groups = 2,
                        .queries = queries,
                        .keys = 1100,
                        .width = width,
                        .causal = true,
                        .kv_start = {0, 77, 9},
                        .kv_length = {1100, 600, 0},
                        .q_offset = {1090, 589, 50}}))
        << queries;
  }
}

TEST_P(AttentionKernel, ProgramsAndBlockClasses) {
  for (const int64_t queries : {2, 50, 270}) {
    for (const Mask mask : {Mask::Unclassed, Mask::Classed}) {
      EXPECT_TRUE(passes({.heads = 3,
                          .queries = queries,
                          .keys = queries == 2 ? 700 : 290,
                          .causal = queries > 50,
                          .score_mod = true,
                          .mask = mask,
                          .dropout = true,
                          .grad_lse = true}))
          << queries;
    }
  }
  EXPECT_TRUE(passes({.queries = 140, .keys = 300, .kv_start = {4}, .mask = Mask::Unclassed}));
}

TEST_P(AttentionKernel, AnyLayout) {
  for (const Layout layout : kLayouts) {
    for (const int64_t queries : {1, 40}) {
      EXPECT_TRUE(
          passes({.batch = 2, .heads = 2, .queries = queries, .keys = 140, .layout = layout}))
          << name(layout);
    }
  }
}

TEST_P(AttentionKernel, TheSameBitsForAnyThreadCount) {
  for (const int64_t queries : {1, 400}) {
    const AttentionCase problem = {.dtype = GetParam(),
                                   .heads = 4,
                                   .groups = 2,
                                   .queries = queries,
                                   .keys = queries == 1 ? 3000 : 520,
                                   .causal = queries > 1};
    const auto on_threads = [&](int count) {
      const ScopedThreads threads(count);
      return run_attention(problem, {});
    };
    const std::vector<Tensor> alone = on_threads(1), shared = on_threads(5);
    for (size_t index = 0; index < alone.size(); ++index) {
      EXPECT_TRUE(same_bits(alone[index], shared[index])) << index;
    }
  }
}

TEST(AttentionKernels, HugeScoresGiveFiniteGradientsAndAnExactDV) {
  for (const DType dtype : {DType::Float32, DType::BFloat16}) {
    EXPECT_TRUE(huge_scores_are_exact({.dtype = dtype, .queries = 150, .keys = 150, .width = 24}));
    EXPECT_TRUE(huge_scores_are_exact({.dtype = dtype, .heads = 4, .keys = 700, .width = 80}));
  }
}

TEST(AttentionKernels, ARangeOutsideTheKeysIsAnError) {
  EXPECT_FAILS(IndexOutOfRange, run_attention({.keys = 8, .kv_start = {-1}}, {}), "kv_start -1");
  EXPECT_FAILS(IndexOutOfRange, run_attention({.keys = 8, .kv_start = {3}, .kv_length = {6}}, {}),
               "kv_length 6");
}

}  // namespace
}  // namespace tenfuse::test
