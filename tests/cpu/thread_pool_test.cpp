#include "cpu/thread_pool.hpp"

#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <ctime>
#include <thread>

#include "cpu/threads.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::cpu {
namespace {

using namespace std::chrono_literals;

/// Runs `body` on all workers at once: no task ends before every one has started.
template <class Body>
void on_every_worker(int workers, const Body& body) {
  std::atomic<int> started = 0;
  parallel_for(workers, workers, [&](int64_t /*task*/, int worker) {
    ++started;
    while (started < workers) std::this_thread::yield();
    body(worker);
  });
}

bool runs_each_task_once(int64_t tasks, int workers) {
  std::vector<std::atomic<int>> runs(tasks), busy(workers);
  std::atomic<bool> shared_a_worker = false;
  parallel_for(tasks, workers, [&](int64_t task, int worker) {
    if (++busy.at(worker) != 1) shared_a_worker = true;
    ++runs.at(task);
    --busy.at(worker);
  });
  return !shared_a_worker &&
         std::ranges::all_of(runs, [](const auto& count) { return count == 1; });
}

TEST(ThreadPool, RunsEachTaskOnce) {
  for (int round = 0; round < 300; ++round) ASSERT_TRUE(runs_each_task_once(round, 1 + round % 17));
}

TEST(ThreadPool, WakesEveryWorkerFromSleep) {
  for (int round = 0; round < 3; ++round) {
    std::atomic<int> seen = 0;
    on_every_worker(16, [&](int worker) { seen |= 1 << worker; });
    EXPECT_EQ(seen, 0xFFFF);
    std::this_thread::sleep_for(20ms);
  }
}

TEST(ThreadPool, ServesConcurrentAndNestedCallers) {
  std::atomic<int> failures = 0;
  const auto call = [&] {
    for (int round = 0; round < 100; ++round) failures += runs_each_task_once(50, 3) ? 0 : 1;
  };
  std::vector<std::thread> callers(4);
  for (std::thread& caller : callers) caller = std::thread(call);

  for (std::thread& caller : callers) caller.join();
  on_every_worker(2, [&](int /*worker*/) { call(); });
  EXPECT_EQ(failures, 0);
}

TEST(ThreadPool, PassesAHelpersErrorToTheCallerAndGoesOn) {
  const auto throw_in_helper = [](int worker) {
    if (worker == 2) throw IndexOutOfRange("from a helper");
  };
  EXPECT_THROW(on_every_worker(3, throw_in_helper), IndexOutOfRange);
  EXPECT_TRUE(runs_each_task_once(100, 3));
}

TEST(ThreadPool, GivesHelpersTheCallersRoundingMode) {
  on_every_worker(2, [](int /*worker*/) {});
  std::fesetround(FE_UPWARD);
  std::array<float, 2> sums{};
  on_every_worker(2, [&](int worker) {
    const volatile float tiny = 1e-20f;
    sums[worker] = 1 + tiny;
  });
  std::fesetround(FE_TONEAREST);
  EXPECT_THAT(sums, testing::Each(testing::Gt(1.f)));
}

TEST(ThreadPool, UsesNoProcessorTimeWhenIdle) {
  on_every_worker(4, [](int /*worker*/) {});
  std::this_thread::sleep_for(100ms);
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(200ms);
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 100);
}

TEST(ThreadPool, WorksInTheChildOfAForkThatInterruptsAGemm) {
#if defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "TSan takes the child's new threads for the parent's";
#endif
  const ScopedThreads threads(3);
  const Tensor x = ones({200, 200});
  const auto multiplies = [&] { return min(matmul(x, x)).item() == 200; };
  ASSERT_TRUE(multiplies());
  std::atomic<bool> done = false;
  std::thread other([&] {
    while (!done) multiplies();
  });
  for (int round = 0; round < 10; ++round) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(30);
      on_every_worker(3, [](int /*worker*/) {});
      _exit(multiplies() ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  done = true;
  other.join();
}

TEST(ThreadPool, RefusesACountThatMakesNoSense) {
  const int before = get_num_threads();
  for (const int count : {0, -1, 1 << 20}) EXPECT_THROW(set_num_threads(count), InvalidArgument);
  EXPECT_EQ(get_num_threads(), before);
}

}  // namespace
}  // namespace tenfuse::cpu
