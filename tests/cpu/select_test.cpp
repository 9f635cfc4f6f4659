#include "cpu/gemm/select.hpp"

#include <gtest/gtest.h>

#include <random>

#include "core/arithmetic.hpp"
#include "cpu/gemm/macro_kernel.hpp"
#include "cpu/threads.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::cpu {
namespace {

constexpr MicroKernel kernel_of(DType dtype, int64_t rows, int64_t vectors, int64_t lanes,
                                double speed) {
  return {.instruction = "",
          .a_dtype = dtype,
          .b_dtype = dtype,
          .rows = rows,
          .vectors = vectors,
          .lanes = lanes,
          .speed = speed,
          .tiles = nullptr};
}

constexpr MicroKernel kVector = kernel_of(DType::Float32, 6, 4, 16, 32);
constexpr MicroKernel kGemv = kernel_of(DType::Float32, 4, 1, 1, 16);
constexpr Machine kServer = {
    .vector = &kVector, .row = &kVector, .gemv = &kGemv, .caches = {48 << 10, 2 << 20}};
constexpr MicroKernel kDoubleVector = kernel_of(DType::Float64, 6, 4, 8, 16);
constexpr MicroKernel kDoubleGemv = kernel_of(DType::Float64, 4, 1, 1, 8);
constexpr Machine kDoubles = {&kDoubleVector, &kDoubleVector, &kDoubleGemv, nullptr,
                              kServer.caches};

Problem layer(int64_t m, int64_t n, int64_t k) {
  return {.m = m, .n = n, .k = k, .b_along_k = true};
}

TEST(Select, GivesEachKindOfShapeItsRoute) {
  EXPECT_EQ(choose_method(layer(1024, 3072, 768), kServer).route, Route::Packed);
  EXPECT_EQ(choose_method(layer(1, 4096, 4096), kServer).route, Route::Gemv);
  EXPECT_EQ(choose_method({.m = 4096, .n = 1, .k = 4096}, kServer).route, Route::Gemv);
  EXPECT_EQ(choose_method({.m = 1, .n = 4096, .k = 4096}, kServer).route, Route::Streamed);
  EXPECT_EQ(choose_method({.batch = 999, .last_batch = 999, .m = 3, .n = 3, .k = 3}, kServer).route,
            Route::Lanes);
  EXPECT_GT(choose_method(layer(64, 64, 100000), kServer).splits, 1);
  EXPECT_EQ(choose_method(layer(512, 512, 100000), kServer).splits, 4);
}

TEST(Select, LeavesALargeWeightUnpackedForAFewRows) {
  const Method method = choose_method(layer(16, 4096, 4096), kServer);
  EXPECT_TRUE(method.swapped && method.a_in_place);
}

TEST(Select, TakesDotProductsForAFewRowsOnlyIfTheyAreLong) {
  MicroKernel wide = kernel_of(DType::Float32, 4, 6, 1, 25);
  wide.runs_along_k = true;
  Machine machine = kServer;
  machine.wide_gemv = &wide;
  EXPECT_EQ(choose_method(layer(7, 4096, 1024), machine).kernel, &wide);
  EXPECT_EQ(choose_method(layer(7, 4096, 64), machine).route, Route::Packed);
}

TEST(Select, PacksAShortWeightForAFewRowsWhereTransposingIsCheap) {
  Machine machine = kServer;
  EXPECT_TRUE(choose_method(layer(5, 4096, 72), machine).swapped);
  machine.costs = kWideZenCosts;
  EXPECT_FALSE(choose_method(layer(5, 4096, 72), machine).swapped);
  EXPECT_TRUE(choose_method(layer(16, 4096, 4096), machine).swapped);
}

TEST(Select, CutsANarrowOutputFinelyOnlyIfAThreadCanKeepItsB) {
  const Blocking short_k = choose_blocking(choose_method(layer(4000, 128, 1000), kServer), 16);
  EXPECT_TRUE(short_k.keeps_b);
  EXPECT_GE(ceil_div(4000, short_k.cell.rows) * ceil_div(128, short_k.cell.columns), 4 * 16);
  EXPECT_FALSE(choose_blocking(choose_method(layer(4000, 128, 9000), kServer), 16).keeps_b);
}

TEST(Select, DerivesItsBlocksFromTheCaches) {
  for (const platform::CacheSizes caches :
       {platform::CacheSizes{32 << 10, 256 << 10}, kServer.caches}) {
    const Method method =
        choose_method(layer(8192, 8192, 8192), {&kVector, &kVector, &kGemv, nullptr, caches});
    const int64_t block_bytes = method.depth * method.block_columns * 4;
    EXPECT_LE(method.depth * kVector.rows * 4, caches.level1);
    EXPECT_LT(block_bytes, caches.level2);
    EXPECT_GT(block_bytes, caches.level2 / 8);
  }
}

TEST(Select, BoundsScratchAndKeepsSummedCellsForAnyShapeAndThreadCount) {
  std::mt19937 random(1);
  const auto size = [&] {
    return static_cast<int64_t>(1 + random() % (int64_t{1} << random() % 24));
  };
  for (int round = 0; round < 2000; ++round) {
    Problem problem = layer(size(), size(), size());
    problem.a_along_k = random() % 2 == 0;
    problem.b_along_k = random() % 2 == 0;
    problem.has_sums = random() % 2 == 0;
    problem.a_is_loaded = random() % 4 == 0;
    problem.b_is_loaded = !problem.a_is_loaded && random() % 3 == 0;
    problem.dtype = round % 2 == 0 ? DType::Float32 : DType::Float64;
    SCOPED_TRACE(testing::Message() << problem.m << " x " << problem.n << " x " << problem.k);
    const Method method = choose_method(problem, round % 2 == 0 ? kServer : kDoubles);
    const Blocking blocking = choose_blocking(method, static_cast<int>(1 + random() % 64));
    ASSERT_LE(MacroKernel::scratch_bytes(method, blocking), (round % 2 == 0 ? 12 : 16) << 20);
    if (!problem.has_sums) continue;
    ASSERT_EQ(blocking.cell.rows, choose_blocking(method, 1).cell.rows);
    ASSERT_LE(ceil_div(problem.m, blocking.cell.rows), 64);
  }
}

TEST(Scratch, DoesNotGrowWithTheOperands) {
  const ScopedThreads threads(2);
  const auto scratch_bytes = [](int64_t m, int64_t k) {
    const Tensor a = ones({k, m}, {.dtype = DType::Float16}),
                 b = ones({k, 32}, {.dtype = DType::Float16});
    reset_stats();
    const Tensor product = matmul_at(a, b);
    return stats().peak_bytes - stats().live_bytes;
  };
  EXPECT_LE(scratch_bytes(4224, 8192), scratch_bytes(2112, 2048) * 5 / 4);
}

}  // namespace
}  // namespace tenfuse::cpu
