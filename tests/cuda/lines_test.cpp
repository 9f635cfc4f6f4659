#include "cuda/rows/lines.hpp"

#include <gtest/gtest.h>

#include <random>

namespace tenfuse::test {
namespace {

/// Below 2^bits, with every magnitude as likely as any other.
int64_t any_size(std::mt19937_64& random, int bits) {
  return std::max<int64_t>(static_cast<int64_t>(random() >> (64 - bits) >> random() % bits), 1);
}

TEST(Divisor, DividesEveryNumberExactly) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 20'000; ++trial) {
    const int64_t value = any_size(random, 62);
    const cuda::arguments::Divisor divisor = cuda::make_divisor(value);
    const int64_t multiple = any_size(random, 63) / value * value;
    for (const uint64_t number : {multiple, std::max<int64_t>(multiple - 1, 0), INT64_MAX}) {
      const auto high = static_cast<uint64_t>(__uint128_t{number} * divisor.multiplier >> 64);
      ASSERT_EQ((high + number) >> divisor.shift, number / value) << number << " / " << value;
    }
  }
}

TEST(PlanReduction, CoversEachLineWithTeamsThatFitABlockAndSumsThatStayShort) {
  std::mt19937_64 random(2);
  for (int trial = 0; trial < 20'000; ++trial) {
    const cuda::LineShape shape{any_size(random, 8), any_size(random, 22), any_size(random, 10)};
    const auto teams = cuda::plan_reduction(shape, trial % 2 == 0, 1 << trial % 5);
    ASSERT_LE(1 << (teams.size_log2 + teams.spacing_log2), cuda::arguments::kThreads);
    ASSERT_GE(teams.splits * teams.split_extent, shape.extent);
    ASSERT_LT((teams.splits - 1) * teams.split_extent, shape.extent);
    ASSERT_LE(teams.split_extent >> teams.size_log2, 512);
    ASSERT_TRUE(teams.splits == 1 || teams.splits < shape.extent) << "the passes would never end";
  }
}

}  // namespace
}  // namespace tenfuse::test
