#include "webgpu/gemm_select.hpp"

#include <gmock/gmock.h>

#include "support/tensors.hpp"

namespace tenfuse::webgpu {
namespace {

constexpr Hardware kDiscrete{.kind = AdapterKind::Discrete, .workgroup_bytes = 49152};
constexpr Hardware kDefaultLimits{};
constexpr Hardware kSoftware{.kind = AdapterKind::Software, .workgroup_bytes = 32768};

GemmTile tile_for(const GemmProblem& problem, const Hardware& hardware = kDiscrete) {
  return explain(select_gemm(problem, hardware), problem).tile;
}

TEST(GemmSelect, ALargeGemmGetsALargeTileAndNoSplit) {
  const GemmProblem problem{.m = 4096, .n = 4096, .k = 4096};
  EXPECT_GE(tile_for(problem).m * tile_for(problem).n, 128 * 64);
  EXPECT_EQ(select_gemm(problem, kDiscrete).chunk, 4096);
}

TEST(GemmSelect, OnlyAColumnMajorAGetsTheShallowTile) {
  for (GemmProblem problem : {GemmProblem{.m = 4096, .n = 4096, .k = 4096},
                              GemmProblem{.m = 8192, .n = 3072, .k = 768}}) {
    EXPECT_EQ(tile_for(problem).k, 16);
    problem.a_is_column_major = true;
    EXPECT_EQ(tile_for(problem).k, 8);
  }
}

TEST(GemmSelect, FewTilesAreMadeSmallerToFillTheGpu) {
  const GemmTile tile = tile_for({.m = 640, .n = 640, .k = 256});
  EXPECT_EQ(tile.m, 64);
  EXPECT_EQ(tile.n, 64);
}

TEST(GemmSelect, FewRowsGetAFlatTileAndASplit) {
  const GemmProblem problem{.m = 16, .n = 4096, .k = 4096};
  EXPECT_EQ(tile_for(problem).m, 16);
  EXPECT_THAT(explain(select_gemm(problem, kDiscrete), problem).reason,
              testing::HasSubstr("splits of"));
}

TEST(GemmSelect, TinyMatricesAndInt64GetNoTile) {
  EXPECT_FALSE(select_gemm({.batch = 70000, .m = 2, .n = 2, .k = 2}, kDiscrete).tile);
  EXPECT_FALSE(select_gemm({.m = 512, .n = 512, .k = 512, .dtype = DType::Int64}, kDiscrete).tile);
}

TEST(GemmSelect, EveryChoiceKeepsWithinTheLimits) {
  test::Inputs random;
  const auto size = [&] { return 1 + random.below(int64_t{2} << random.below(17)); };
  for (int trial = 0; trial < 2000; ++trial) {
    const GemmProblem problem{.batch = 1 + random.below(3),
                              .m = size(),
                              .n = size(),
                              .k = size() - 1,
                              .longest_chunk = size()};
    for (const Hardware& hardware : {kDiscrete, kDefaultLimits, kSoftware}) {
      const GemmKernel kernel = select_gemm(problem, hardware);
      ASSERT_GE(kernel.chunk, 1);
      ASSERT_LE(kernel.chunk, problem.longest_chunk);
      if (!kernel.tile) continue;
      ASSERT_LE(kernel.tile->workgroup_bytes(), hardware.workgroup_bytes);
      ASSERT_LE(kernel.tile->threads(), kWorkgroupThreads);
    }
  }
}

}  // namespace
}  // namespace tenfuse::webgpu
