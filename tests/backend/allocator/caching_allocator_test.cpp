#include "backend/caching_allocator.hpp"

#include <atomic>
#include <thread>

#include "support/assertions.hpp"
#include "tenfuse/error.hpp"

namespace tenfuse::test {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

/// An allocator on a pretended device, whose blocks are numbers and take no memory.
class Allocator : public testing::Test {
 protected:
  std::atomic<int64_t> capacity = INT64_MAX;
  std::atomic<int64_t> held = 0;
  std::atomic<intptr_t> requests = 0;

  CachingAllocator::Source source(int64_t largest_block = INT64_MAX) {
    return {.device = "pretended",
            .allocate = [this](int64_t bytes) -> void* {
              if (bytes > capacity - held) return nullptr;
              held += bytes;
              return reinterpret_cast<void*>(++requests);
            },
            .release = [this](void* /*block*/, int64_t bytes) { held -= bytes; },
            .largest_block = largest_block};
  }

  CachingAllocator allocator{source()};
};

TEST_F(Allocator, SizeClassesWasteAtMostAnEighth) {
  for (int64_t bytes = 1; bytes < int64_t{1} << 61; bytes += bytes / 3 + 1) {
    const int64_t size = CachingAllocator::size_class(bytes);
    ASSERT_GE(size, bytes);
    ASSERT_LE(size - bytes, std::max<int64_t>(bytes / 8, 255));
    ASSERT_EQ(size % 256, 0);
    ASSERT_EQ(CachingAllocator::size_class(size), size);
  }
}

TEST_F(Allocator, ReusesAFreedBlockOfTheSameClass) {
  void* const first = allocator.allocate(1000).get();
  EXPECT_EQ(allocator.cached_bytes(), 1024);
  const Buffer again = allocator.allocate(1020);
  EXPECT_EQ(again.get(), first);
  EXPECT_EQ(allocator.cached_bytes(), 0);
  EXPECT_NE(allocator.allocate(1020).get(), first);
  EXPECT_EQ(requests, 2);
}

TEST_F(Allocator, KeepsEachStreamsBlocksApart) {
  int stream = 0;
  void* const first = allocator.allocate(1000, &stream).get();
  EXPECT_NE(allocator.allocate(1000).get(), first);
  EXPECT_EQ(allocator.allocate(1000, &stream).get(), first);
}

TEST_F(Allocator, EmptyingTheCacheLeavesBlocksInUse) {
  const Buffer used = allocator.allocate(1024);
  allocator.allocate(2048);
  allocator.empty_cache();
  EXPECT_EQ(held, 1024);
}

TEST_F(Allocator, GivesItsCacheBackUnderPressure) {
  capacity = 10 * kMiB;
  allocator.allocate(6 * kMiB);
  const Buffer larger = allocator.allocate(8 * kMiB);
  EXPECT_EQ(held, 8 * kMiB);
}

TEST_F(Allocator, OutOfMemoryNamesTheDeviceAndLeavesItUsable) {
  capacity = kMiB;
  EXPECT_FAILS(OutOfMemory, allocator.allocate(2 * kMiB), "pretended", "2097152");
  EXPECT_FAILS(OutOfMemory, allocator.allocate(INT64_MAX));
  EXPECT_NE(allocator.allocate(kMiB), nullptr);
}

TEST_F(Allocator, EverGrowingRequestsDoNotFillTheDevice) {
  for (int64_t size = kMiB; size <= 512 * kMiB; size += kMiB) allocator.allocate(size);
  EXPECT_LE(held, 600 * kMiB);
}

TEST_F(Allocator, ASteadyLoopAsksTheSystemOnlyInItsFirstRound) {
  const auto round = [&] {
    const Buffer weights = allocator.allocate(100 * kMiB);
    for (const int64_t size : {3 * kMiB, 20 * kMiB, 7 * kMiB}) allocator.allocate(size);
  };
  round();
  const intptr_t first = requests;
  for (int i = 0; i < 10; ++i) round();
  EXPECT_EQ(requests, first);
}

TEST_F(Allocator, NeverRoundsPastTheLargestBlock) {
  CachingAllocator limited(source(1'000'000));
  const Buffer block = limited.allocate(999'999);
  EXPECT_EQ(held, 1'000'000);
}

TEST_F(Allocator, ThreadsLoseNoBlock) {
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      for (int64_t round = 1; round <= 2000; ++round) {
        const Buffer first = allocator.allocate(round % 97 * kMiB + 1);
        EXPECT_NE(allocator.allocate(round % 97 * kMiB + 1), first);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  allocator.empty_cache();
  EXPECT_EQ(held, 0);
}

}  // namespace
}  // namespace tenfuse::test
