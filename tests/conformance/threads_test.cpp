// Many threads, forward and backward at once.

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <latch>
#include <thread>

#include "conformance/device_test.hpp"

namespace tenfuse::test {
namespace {

constexpr int kThreads = 8;

CONFORMANCE_SUITE(Threads, cases());

std::chrono::seconds duration() {
  const char* full = std::getenv("TENFUSE_TEST_FULL");
  return std::chrono::seconds(full != nullptr && std::string_view(full) == "1" ? 60 : 1);
}

TEST_P(Threads, GetTheBitsOfOneThread) {
  // All threads differentiate by the same weights, and each also by a table of its own.
  const Tensors shared =
      leaves({weight({136, 72}), normal({136}), weight({72, 136}), normal({72}), weight({72, 24})});
  struct Batch {
    Tensor table;
    Tensor rows;
    Tensor labels;
  };
  const auto step = [&](const Batch& batch) {
    const Tensor x = index_select(batch.table, 0, batch.rows);
    const Tensor h = mlp(x, shared[0], shared[1], shared[2], shared[3], Activation::Gelu, x);
    const Tensor logits =
        fused_matmul(softmax(h), shared[4], [](Expr acc) { return acc + 0.5 * tanh(acc); });
    const Tensor loss = cross_entropy(logits, batch.labels) + mean(h * h);
    Tensors inputs = shared;
    inputs.push_back(batch.table);
    Tensors results = grad(loss, inputs);
    results.push_back(loss.detach());
    std::vector<std::vector<std::byte>> bits;
    for (const Tensor& result : results) bits.push_back(bytes_of(result));
    return bits;
  };
  std::vector<Batch> batches;
  for (int64_t i = 0; i < kThreads; ++i) {
    // Some are large enough to be shared out among the CPU's own threads.
    const int64_t rows = 1 + (device().is_cpu() ? 12 : 1) * i * i;
    batches.push_back({normal({50, 72}).set_requires_grad(),
                       uniform({rows}, 0, 50, {.dtype = DType::Int64}),
                       uniform({rows}, 0, 24, {.dtype = DType::Int64})});
  }

  // The threads go first, so that they also race to fill every cache.
  std::vector<std::vector<std::vector<std::byte>>> firsts(kThreads);
  std::atomic<int64_t> differences = 0;
  std::latch start(kThreads);
  std::vector<std::thread> threads;
  threads.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    threads.emplace_back([&, i] {
      start.arrive_and_wait();
      firsts[i] = step(batches[i]);
      const auto end = std::chrono::steady_clock::now() + duration();
      do {
        if (step(batches[i]) != firsts[i]) ++differences;
      } while (std::chrono::steady_clock::now() < end);
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(differences, 0);

  const int original = get_num_threads();
  set_num_threads(1);
  for (int i = 0; i < kThreads; ++i) EXPECT_TRUE(step(batches[i]) == firsts[i]) << "thread " << i;
  set_num_threads(original);
}

TEST_P(Threads, LoseNoGradientOfASharedLeaf) {
  constexpr int kRounds = 25;
  const Tensor w = zeros({3}, on()).set_requires_grad();
  std::vector<std::thread> threads;
  threads.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    threads.emplace_back([&] {
      for (int round = 0; round < kRounds; ++round) sum(w * 2).backward();
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_TRUE(has_values(w.grad(), std::vector<double>(3, 2 * kThreads * kRounds)));
}

}  // namespace
}  // namespace tenfuse::test
