// Determinism, threads and memory.

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <thread>

#include "conformance/gemms.hpp"

namespace tenfuse::test {
namespace {

/// `work` gives the same bits on each run, and on the CPU for each thread count.
void expect_repeatable(const std::function<Tensors()>& work) {
  const Tensors first = work();
  const int original = get_num_threads();
  for (const int threads : {1, 2, 3, 16}) {
    set_num_threads(threads);
    const Tensors again = work();
    for (size_t i = 0; i < first.size(); ++i) {
      EXPECT_TRUE(same_bits(again[i], first[i])) << "result " << i << ", " << threads << " threads";
    }
  }
  set_num_threads(original);
}

CONFORMANCE_SUITE(Determinism, cases({DType::Float32, DType::BFloat16}));

TEST_P(Determinism, HoldsForGemms) {
  for (const auto& [m, n, k] : {Sizes{200, 264, 264}, Sizes{1, 1032, 1032}, Sizes{24, 40, 16392}}) {
    const Tensor x = normal({m, k});
    const Tensor w = normal({n, k});
    expect_repeatable([&] { return Tensors{linear(x, w)}; });
  }
}

TEST_P(Determinism, HoldsForAnMlpsGradients) {
  const Tensors in = leaves(
      {normal({1032, 24}), weight({136, 24}), normal({136}), weight({24, 136}), normal({24})});
  const Tensor g = normal({1032, 24});
  expect_repeatable(
      [&] { return grad(mlp(in[0], in[1], in[2], in[3], in[4], Activation::Gelu), in, g); });
}

TEST_P(Determinism, HoldsForSums) {
  const Tensor x = normal({3001, 131});
  const Tensors factors = leaves({normal({131}), normal({3001, 1}), normal({})});
  const Tensor index = uniform({3001}, 0, 5, {.dtype = DType::Int64});
  expect_repeatable([&] {
    Tensors results = {sum(x), sum(x, 0), sum(x, 1), index_add(zeros({5, 131}, on()), 0, index, x)};
    for (const Tensor& factor : factors) results.push_back(grad(x * factor, {factor}, x)[0]);
    return results;
  });
}

TEST_P(Determinism, HoldsForSoftmaxMapsAndRandomNumbers) {
  const Tensor x = normal({3, 50257});
  expect_repeatable([&] {
    const Tensor y = softmax(x);
    return Tensors{y, softmax_bwd(x, y), softmax(x, 0), gelu(x),
                   randn(x.shape(), on(), Generator(1))};
  });
}

CONFORMANCE_SUITE(Runtime, cases());

TEST_P(Runtime, SeveralThreadsMayCallAtOnce) {
  const Tensor w = weight({136, 72});
  const Tensor bias = normal({136});
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&, x = normal({200, 72})] {
      const Array expected = linear(host(x), host(w), host(bias), Activation::Relu);
      for (int round = 0; round < 5; ++round) {
        EXPECT_TRUE(matches(linear(x, w, bias, Activation::Relu), expected));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

TEST_P(Runtime, AChildOfForkCanMultiply) {
  if (!device().is_cpu()) GTEST_SKIP() << "only the CPU survives fork";
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer lets no child of a threaded process start threads";
#endif
  const int original = get_num_threads();
  set_num_threads(2);
  const Tensor x = normal({264, 264});
  const Tensor expected = matmul(x, x);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(same_bits(matmul(x, x), expected) ? 0 : 1);
  }
  set_num_threads(original);
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST_P(Runtime, ALongChainOfSmallKernelsStaysInOrder) {
  Tensor x = tensor({0, 1});
  for (int i = 0; i < 3000; ++i) x = x + 1;
  EXPECT_TRUE(has_values(x, {3000, 3001}));
}

TEST_P(Runtime, OutOfMemoryLeavesTheDeviceUsable) {
  EXPECT_FAILS(OutOfMemory, empty({int64_t{1} << 50}, on()));
  EXPECT_TRUE(has_values(tensor({1, 2}) + 1, {2, 3}));
}

TEST_P(Runtime, TensorsAndScratchAreGivenBack) {
  const int64_t before = stats().live_bytes;
  host(sum(linear(normal({24, 8200}), normal({40, 8200}))));
  EXPECT_EQ(stats().live_bytes, before);
  const Tensor kept = tensor({1, 2}) + 1;
  empty_cache(device());
  EXPECT_TRUE(has_values(kept, {2, 3}));
}

TEST_P(Runtime, RepeatedBackwardSharesNoMemoryBetweenGradients) {
  const Tensors in = leaves({tensor({1, 2}), tensor({3, 4})});
  const Tensor g = tensor({5, 6});
  (in[0] + in[1]).backward(g);
  (in[0] + in[1]).backward(g);
  EXPECT_TRUE(has_values(in[0].grad(), {10, 12}));
  EXPECT_TRUE(has_values(in[1].grad(), {10, 12}));
  EXPECT_TRUE(has_values(g, {5, 6}));
  EXPECT_NE(in[0].grad().storage(), in[1].grad().storage());
}

TEST_P(Runtime, ASavedTensorChangedThroughAViewStopsBackward) {
  const Tensor x = leaves({tensor({1, 2})})[0];
  const Tensor factor = tensor({3, 4});
  const Tensor y = sum(x * factor);
  assign(slice(factor, 0, 1, 2), 0);
  EXPECT_FAILS(InvalidArgument, y.backward());
}

class Gigabytes : public DeviceTest {
 protected:
  void SetUp() override {
    const char* full = std::getenv("TENFUSE_TEST_FULL");
    if (full == nullptr || std::string_view(full) != "1") GTEST_SKIP() << "set TENFUSE_TEST_FULL=1";
    DeviceTest::SetUp();
  }

  void TearDown() override {
    if (IsSkipped()) return;
    DeviceTest::TearDown();
    empty_cache(device());
  }

  /// Why the device cannot hold `shape`; empty if it can.
  static std::string lack_of_room(const Shape& shape) {
    try {
      empty(shape, on());
    } catch (const OutOfMemory& error) {
      return error.what();
    }
    return "";
  }
};

INSTANTIATE_TEST_SUITE_P(, Gigabytes, testing::ValuesIn(cases({DType::BFloat16})),
                         testing::PrintToStringParamName());

TEST_P(Gigabytes, TwentyMillionDenseRowsOfOnesHaveTheMeanOne) {
  EXPECT_TRUE(has_values(mean(ones({20'000'000, 3}, {.device = device()}), 0), {1, 1, 1}, 2e-7));
}

TEST_P(Gigabytes, PastTwoToThe31ElementsEveryKernelIsRightToTheLast) {
  constexpr int64_t kSide = 46'400;
  if (const std::string reason = lack_of_room({kSide, kSide}); !reason.empty())
    GTEST_SKIP() << reason;
  const Tensor x = normal({kSide, 8});
  const Tensor w = normal({kSide, 8});
  Tensor y = linear(x, w);
  const Tensor last_rows = slice(y, 0, -3, {});
  EXPECT_TRUE(matches(last_rows, linear(host(slice(x, 0, -3, {})), host(w))));
  const Array before = host(last_rows);
  EXPECT_TRUE(matches(slice(sum(y, 1), 0, -3, {}), sum(before, {1})));
  const Tensor index = tensor({kSide - 3, kSide - 2, kSide - 1}, {.dtype = DType::Int64});
  EXPECT_TRUE(equals(index_select(y, 0, index), before));
  y += 100;
  EXPECT_TRUE(matches(last_rows, before + 100));
  assign(select(select(y, 0, -1), 0, -2), 1000);
  EXPECT_EQ(argmax(y).item<int64_t>(), kSide * kSide - 2);
}

}  // namespace
}  // namespace tenfuse::test
