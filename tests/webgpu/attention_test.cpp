#include "platform/environment.hpp"
#include "support/attention_kernels.hpp"
#include "webgpu/adapter_test.hpp"

namespace tenfuse::test {
namespace {

using Mask = AttentionCase::Mask;
using webgpu::AdapterKind;

using AttentionSample = AdapterTest;

class Attention : public AdapterTest {
 protected:
  void SetUp() override {
    AdapterTest::SetUp();
    if (!IsSkipped() && hardware().kind == AdapterKind::Software &&
        !platform::environment_variable("TENFUSE_TEST_FULL")) {
      GTEST_SKIP() << "a software driver compiles each kernel for seconds: set TENFUSE_TEST_FULL=1";
    }
  }

  /// The adapter, with the kernels of a GPU and no more memory than WebGPU guarantees.
  static Device as_gpu() {
    static const Device gpu = TestBackend::start({.kind = AdapterKind::Discrete,
                                                  .storage_bindings = hardware().storage_bindings})
                                  .device();
    return gpu;
  }

  static Device with_small_bindings() {
    static const Device small = [] {
      webgpu::Hardware limits = hardware();
      limits.binding_bytes = 40 << 10;
      return TestBackend::start(limits).device();
    }();
    return small;
  }
};

TEST_F(Attention, RaggedLengthsAndWidths) {
  EXPECT_TRUE(attention_matches({.dtype = DType::Float16,
                                 .batch = 2,
                                 .queries = 70,
                                 .keys = 131,
                                 .width = 7,
                                 .value_width = 141,
                                 .layout = Layout::Reversed},
                                device()));
}

TEST_F(Attention, RangesOffsetsAndGroups) {
  AttentionCase problem = {.batch = 4,
                           .heads = 4,
                           .groups = 2,
                           .queries = 150,
                           .keys = 200,
                           .causal = true,
                           .kv_start = {0, 37, 200, 5},
                           .kv_length = {200, 140, 0, 131},
                           .q_offset = {-40, 61, 0, 1e18},
                           .grad_lse = true};
  EXPECT_TRUE(attention_matches(problem, device()));
  problem.keys = 700;
  problem.kv_length = {700, 500, 0, 131};
  EXPECT_TRUE(attention_matches(problem, with_small_bindings()));

  problem.kv_start[3] = -1;
  EXPECT_FAILS(IndexOutOfRange, host(run_attention(problem, device())[0]), "attention", "-1");
  problem.kv_start[3] = 600;
  EXPECT_FAILS(IndexOutOfRange, host(run_attention(problem, device())[0]), "attention", "730");
}

TEST_F(AttentionSample, FewQueriesAgainstSplitKeys) {
  EXPECT_TRUE(attention_matches({.dtype = DType::BFloat16,
                                 .batch = 3,
                                 .heads = 6,
                                 .groups = 2,
                                 .queries = 2,
                                 .keys = 600,
                                 .causal = true,
                                 .kv_start = {0, 77, 9},
                                 .kv_length = {600, 300, 0},
                                 .q_offset = {590, 333, 50}},
                                device()));
}

TEST_F(Attention, ProgramsAndBlockClasses) {
  for (const int64_t queries : {5, 270}) {
    EXPECT_TRUE(attention_matches({.heads = 2,
                                   .queries = queries,
                                   .keys = 290,
                                   .score_mod = true,
                                   .mask = Mask::Classed,
                                   .dropout = true},
                                  device()))
        << queries;
  }
}

TEST_F(Attention, AMaskThatSpansSeveralBindings) {
  EXPECT_TRUE(attention_matches(
      {.heads = 2, .queries = 200, .keys = 300, .causal = true, .mask = Mask::Classed},
      with_small_bindings()));
}

TEST_F(Attention, HugeScoresGiveFiniteGradientsAndAnExactDV) {
  EXPECT_TRUE(huge_scores_are_exact({.queries = 150, .keys = 150, .width = 24}, device()));
  EXPECT_TRUE(huge_scores_are_exact({.queries = 4, .keys = 600, .width = 24}, device()));
}

TEST_F(Attention, TheTilesOfAGpu) {
  for (const int64_t width : {64, 128}) {
    const AttentionCase problem = {
        .heads = 2, .queries = 140, .keys = 140, .width = width, .causal = true};
    EXPECT_TRUE(attention_matches(problem, as_gpu())) << width;
    EXPECT_TRUE(huge_scores_are_exact(problem, as_gpu())) << width;
  }
}

TEST_F(AttentionSample, TooFewBindingsAreRefused) {
  webgpu::Hardware limits = hardware();
  limits.storage_bindings = 4;
  EXPECT_FAILS(NotImplemented, run_attention({}, TestBackend::start(limits).device()), "bindings");
}

}  // namespace
}  // namespace tenfuse::test
