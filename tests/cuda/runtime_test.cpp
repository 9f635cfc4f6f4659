// Streams, graphs, memory and processes.

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <future>
#include <list>
#include <set>

#include "cuda/runtime/context.hpp"
#include "cuda/support.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

using cuda::check;
using cuda::driver;

constexpr const char* kAction = "a test's own call";

/// The GPU as a host framework has it: the same primary context, through handles of its own.
cuda::Context& framework() {
  static auto* const context = new cuda::Context(0);
  return *context;
}

class OwnStream {
 public:
  OwnStream() { check(driver().cuStreamCreate(&stream_, cuda::kStreamNonBlocking), kAction); }
  OwnStream(const OwnStream&) = delete;
  OwnStream& operator=(const OwnStream&) = delete;
  ~OwnStream() {
    driver_.cuStreamSynchronize(stream_);
    driver_.cuStreamDestroy(stream_);
  }

  cuda::Stream get() const { return stream_; }
  ExecutionContext context() const { return {.stream = stream_}; }

 private:
  const cuda::Driver& driver_ = driver();
  cuda::Stream stream_ = nullptr;
};

/// Holds up the current stream until it is opened, or gives up after some seconds.
class StreamGate {
 public:
  StreamGate() {
    void* memory = nullptr;
    check(driver().cuMemHostAlloc(&memory, sizeof(*state_), cuda::kHostAllocDeviceMap), kAction);
    state_ = new (memory) std::atomic<int>(kShut);
    const cuda::Function wait = framework().kernel({"gate"}, [] {
      return std::string(R"(extern "C" __global__ void gate(volatile int* state) {
        for (const long long start = clock64(); *state == 0;) {
          if (clock64() - start > 5'000'000'000) *state = 2;
        }
      })");
    });
    framework().launch(wait, {}, memory);
  }

  /// Whether it was still shut, so that nothing has waited for the stream.
  bool open() { return state_->exchange(kOpen) == kShut; }

 private:
  static constexpr int kShut = 0;
  static constexpr int kOpen = 1;
  std::atomic<int>* state_;
};

class GpuRuntime : public NeedsGpu {
 protected:
  void SetUp() override {
    NeedsGpu::SetUp();
    if (!IsSkipped()) scope_.emplace(framework());
  }

  static Backend& backend() { return backend_for(kGpu); }
  static Tensor tensor(const std::vector<double>& values) {
    return Inputs(DType::Float32, kGpu).tensor(values);
  }

  /// Every kind of kernel, scratch memory too. Each element of the result is the sum of `x`.
  static Tensor through_every_kernel(const Tensor& x, const Tensor& index) {
    const Tensor weights = softmax(zeros({1 << 18}, {.device = kGpu}));
    const Tensor total = sum(weights) * sum(index_select(x, 0, index));
    return index_add(zeros_like(x), 0, index, broadcast_to(total, x.shape()));
  }

 private:
  std::optional<cuda::Context::Scope> scope_;
};

TEST_F(GpuRuntime, WorkGoesOnTheCallersStreamAndNothingWaitsForIt) {
  const OwnStream stream;
  const ScopedContext scoped(stream.context());
  const Tensor x = tensor({1, 2});
  const Tensor index = asarray({1, 0}, {.device = kGpu});
  assign(x, through_every_kernel(x, index));
  synchronize(kGpu);

  StreamGate gate;
  assign(x, through_every_kernel(x, index));
  const Tensor uploaded = tensor({7, 8});
  {
    const OwnStream other;
    const ScopedContext elsewhere(other.context());
    EXPECT_TRUE(has_values(x, {3, 3}));
  }
  EXPECT_TRUE(gate.open());
  EXPECT_TRUE(has_values(x, {6, 6}));
  EXPECT_TRUE(has_values(uploaded, {7, 8}));
}

TEST_F(GpuRuntime, AConsumerStreamWaitsForItsProducer) {
  const OwnStream producer;
  const OwnStream consumer;
  Tensor x = tensor({1, 2});
  x += 1;
  host(x * 2);
  const ScopedContext producing(producer.context());
  StreamGate gate;
  x += 1;
  backend().order_streams(producer.get(), consumer.get());
  const ScopedContext consuming(consumer.context());
  const Tensor y = x * 2;
  EXPECT_TRUE(gate.open());
  EXPECT_TRUE(has_values(y, {6, 8}));
}

TEST_F(GpuRuntime, ABlockFreedOnOneStreamIsNotHandedToAnother) {
  const void* freed = backend().allocate(12345).get();
  EXPECT_EQ(backend().allocate(12345).get(), freed);
  const OwnStream stream;
  const ScopedContext scoped(stream.context());
  EXPECT_NE(backend().allocate(12345).get(), freed);
}

TEST_F(GpuRuntime, PageLockedMemoryMayBeReusedAsSoonAsItIsUploaded) {
  constexpr int64_t kCount = 1 << 24;
  void* memory = nullptr;
  check(driver().cuMemHostAlloc(&memory, kCount * sizeof(int), 0), kAction);
  int& last = static_cast<int*>(memory)[kCount - 1];
  last = 1;
  const Tensor x = from_host(memory, DType::Int32, {kCount}, {.device = kGpu});
  last = 2;
  EXPECT_EQ(select(x, 0, -1).item<int>(), 1);
}

TEST_F(GpuRuntime, FillingTheGpuThrowsAndLeavesItUsable) {
  const int64_t bytes = framework().hardware().memory_bytes / 8;
  std::vector<Buffer> blocks;
  const auto fill = [&] {
    for (int i = 0; i < 9; ++i) blocks.push_back(backend().allocate(bytes));
  };
  EXPECT_FAILS(OutOfMemory, fill(), "cuda:0");
  EXPECT_TRUE(has_values(tensor({1, 2}) + 1, {2, 3}));

  // The freed blocks are cached, and must make way for one of another size.
  const int64_t half = std::ssize(blocks) * bytes / 2;
  blocks.clear();
  EXPECT_NE(backend().allocate(half), nullptr);
  empty_cache(kGpu);
}

TEST_F(GpuRuntime, ARecordingRunsOnlyWhenReplayed) {
  Tensor x = tensor({1, 2});
  const std::function<void()> replay = backend().record([&] {
    x *= 2;
    x += 1;
  });
  EXPECT_TRUE(has_values(x, {1, 2}));
  replay();
  const OwnStream stream;
  backend().order_streams(nullptr, stream.get());
  const ScopedContext scoped(stream.context());
  replay();
  EXPECT_TRUE(has_values(x, {7, 11}));
}

TEST_F(GpuRuntime, ARecordingKeepsTheCallersAllocator) {
  std::vector<Buffer> pool;
  const Tensor x = tensor({1, 2});
  const Tensor index = asarray({1, 0}, {.device = kGpu});
  const ScopedContext scoped({.allocate = [&](Device, int64_t bytes) {
    return pool.emplace_back(backend().allocate(bytes));
  }});
  const auto replay = backend().record([&] { assign(x, through_every_kernel(x, index)); });
  EXPECT_FALSE(pool.empty());
  for (int i = 0; i < 3; ++i) replay();
  EXPECT_TRUE(has_values(x, {12, 12}));
}

TEST_F(GpuRuntime, ARecordingRefusesTheHostAndLeavesTheDeviceUsable) {
  const Tensor x = tensor({1, 2});
  const auto nothing = backend().record([] {});
  const std::function<void()> refused[] = {[&] { host(x); }, [&] { tensor({3}); },
                                           [&] { synchronize(kGpu); },
                                           [&] { backend().record([] {}); }, nothing};
  for (const auto& work : refused) {
    EXPECT_FAILS(InvalidArgument, backend().record(work), "captured");
    EXPECT_TRUE(has_values(x + 1, {2, 3}));
  }
}

TEST_F(GpuRuntime, KernelsCompileAndAllocateInsideAFrameworksCapture) {
  const OwnStream stream;
  const ScopedContext scoped(stream.context());
  const Tensor x = tensor({1, 2});
  const Tensor index = asarray({1, 0}, {.device = kGpu});
  const int64_t live_bytes = stats().live_bytes;
  backend().allocate(1 << 24);

  cuda::GraphHandle graph = nullptr;
  cuda::GraphExecutable executable = nullptr;
  check(driver().cuStreamBeginCapture(stream.get(), cuda::CaptureMode::Global), kAction);
  const auto new_kernel = [](const Expr& value) { return maximum(abs(-value), value) + value; };
  assign(x, fused_map(new_kernel, through_every_kernel(x, index)));
  empty_cache(kGpu);
  EXPECT_FAILS(InvalidArgument, host(x), "captured");
  check(driver().cuStreamEndCapture(stream.get(), &graph), kAction);
  check(driver().cuGraphInstantiateWithFlags(&executable, graph, 0), kAction);
  driver().cuGraphDestroy(graph);
  EXPECT_EQ(stats().live_bytes, live_bytes);

  // The graph's temporaries must be neither given back nor handed out.
  empty_cache(kGpu);
  const Tensor bystander = ones({1 << 18}, {.device = kGpu});
  for (int i = 0; i < 2; ++i) check(driver().cuGraphLaunch(executable, stream.get()), kAction);
  EXPECT_TRUE(has_values(x, {24, 24}));
  EXPECT_EQ(sum(bystander).item(), 1 << 18);
  driver().cuGraphExecDestroy(executable);
}

/// What `work` launches on `stream`, captured as a host framework would.
std::function<void()> captured_by_a_framework(const OwnStream& stream,
                                              const std::function<void()>& work) {
  cuda::GraphHandle graph = nullptr;
  cuda::GraphExecutable made = nullptr;
  check(driver().cuStreamBeginCapture(stream.get(), cuda::CaptureMode::Global), kAction);
  work();
  check(driver().cuStreamEndCapture(stream.get(), &graph), kAction);
  check(driver().cuGraphInstantiateWithFlags(&made, graph, 0), kAction);
  driver().cuGraphDestroy(graph);
  const std::shared_ptr<cuda::GraphExecutableTag> executable(made, driver().cuGraphExecDestroy);
  return [&stream, executable] {
    check(driver().cuGraphLaunch(executable.get(), stream.get()), kAction);
  };
}

TEST_F(GpuRuntime, AFrameworksGraphDrawsNewNumbersOnEachReplay) {
  const OwnStream stream;
  const ScopedContext scoped(stream.context());
  const Tensor x = zeros({2, 8}, {.device = kGpu});
  const auto replay = captured_by_a_framework(stream, [&] {
    for (const int row : {0, 1}) assign(select(x, 0, row), randn({8}, {.device = kGpu}));
  });
  std::set<double> seen;
  for (int i = 0; i < 3; ++i) {
    replay();
    for (const double value : x.to_vector()) seen.insert(value);
  }
  EXPECT_EQ(seen.size(), 3 * 16);
}

TEST_F(GpuRuntime, AFrameworksGraphTakesAnOptimizersNextStep) {
  const OwnStream stream;
  const ScopedContext scoped(stream.context());
  const Tensor parameter = nn::Parameter(ones({2}, {.device = kGpu}));
  parameter.set_grad(ones_like(parameter));
  const optim::Adam optimizer({parameter}, {.lr = 0.125});
  const optim::lr_scheduler::LambdaLR schedule(
      optimizer, [](int64_t step) { return static_cast<double>(1 + step); });
  const auto replay = captured_by_a_framework(stream, [&] {
    optimizer.step();
    EXPECT_FAILS(InvalidArgument, schedule.step(), "between the replays");
  });
  // With a steady gradient and the right bias corrections, Adam moves by its rate.
  for (const double expected : {0.875, 0.625, 0.25}) {
    replay();
    schedule.step();
    EXPECT_TRUE(has_values(parameter, {expected, expected}, 1e-5));
  }
  EXPECT_EQ(optimizer.state_dict().at("state.0.step").item(), 3);
}

TEST_F(GpuRuntime, OneKernelLoadsWhileAnotherIsBeingMade) {
  const auto source = [] { return std::string(R"(extern "C" __global__ void idle() {})"); };
  const auto load_on_another_thread = [&] {
    const cuda::Context::Scope scope(framework());
    return framework().kernel({"idle", {2}}, source);
  };
  std::future<cuda::Function> other;
  const cuda::Function own = framework().kernel({"idle", {1}}, [&] {
    other = std::async(std::launch::async, load_on_another_thread);
    EXPECT_EQ(other.wait_for(std::chrono::seconds(30)), std::future_status::ready);
    return source();
  });
  EXPECT_NE(other.get(), own);
  EXPECT_EQ(framework().kernel({"idle", {1}}, [] { return std::string("never made"); }), own);
}

/// Kernels that add their number to a total, in a context that keeps few of them.
class Adders {
 public:
  /// Whether the kernel had to be loaded. They share a source, so that only one is compiled.
  bool add(int64_t number) {
    bool loaded = false;
    const cuda::Function function = context_->kernel({"add", {number}}, [&] {
      loaded = true;
      return std::string(R"(extern "C" __global__ void add(long long* total, long long number) {
        *total += number;
      })");
    });
    context_->launch(function, {}, total_.data(), number);
    return loaded;
  }
  /// Launches enough new kernels to push out any that is not held, and returns what they add.
  int64_t crowd() {
    int64_t sum = 0;
    for (size_t i = 0; i < 8 * kOutlived; ++i) {
      add(++newest_);
      sum += newest_;
    }
    return sum;
  }
  int64_t total() const { return static_cast<int64_t>(total_.item()); }

 private:
  static constexpr size_t kOutlived = 4;
  static cuda::Context* new_context() {
    static auto& kept = *new std::list<cuda::Context>;
    return &kept.emplace_back(0, kOutlived);
  }

  cuda::Context* context_ = new_context();
  Tensor total_ = zeros({1}, {.dtype = DType::Int64, .device = kGpu});
  int64_t newest_ = 100;
};

TEST_F(GpuRuntime, AKernelIsUnloadedOnceItHasRunAndIsNotUsed) {
  Adders adders;
  EXPECT_TRUE(adders.add(1));
  EXPECT_FALSE(adders.add(1));
  int64_t expected = 2 + adders.crowd();
  EXPECT_TRUE(adders.add(1));
  {
    // Nothing here waits for the default stream, so its kernel might still be running.
    EXPECT_EQ(adders.total(), ++expected);
    const OwnStream stream;
    const ScopedContext scoped(stream.context());
    expected += adders.crowd();
  }
  EXPECT_FALSE(adders.add(1));
  EXPECT_EQ(adders.total(), expected + 1);
}

TEST_F(GpuRuntime, AKernelIsNotUnloadedWhileAGraphHoldsIt) {
  const OwnStream stream;
  const OwnStream other;
  const ScopedContext scoped(stream.context());
  Adders adders;
  EXPECT_EQ(adders.total(), 0);
  int64_t expected = 0;
  const auto replay = captured_by_a_framework(stream, [&] {
    adders.add(1);
    // Unloading on another thread must leave the capture valid.
    expected += std::async(std::launch::async, [&] {
                  const cuda::Context::Scope scope(framework());
                  const ScopedContext elsewhere(other.context());
                  return adders.crowd();
                }).get();
    adders.add(2);
  });
  check(driver().cuStreamSynchronize(other.get()), kAction);
  expected += adders.crowd();
  replay();
  EXPECT_FALSE(adders.add(1));
  EXPECT_EQ(adders.total(), expected + 4);
}

TEST_F(GpuRuntime, AForkedChildGetsATypedError) {
  Tensor x = tensor({1, 2});
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    const bool refused = fails(typeid(BackendUnavailable), [&] { x + 1; }, {"fork"});
    x = {};
    empty_cache(kGpu);
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(has_values(x + 1, {2, 3}));
}

class GpuPair : public NeedsGpu {
 protected:
  static inline const Device kSecond{DeviceType::Cuda, 1};

  void SetUp() override {
    NeedsGpu::SetUp();
    if (IsSkipped()) return;
    int count = 0;
    check(driver().cuDeviceGetCount(&count), kAction);
    if (count < 2) GTEST_SKIP() << "needs two GPUs, such as the emulator has";
  }

  static cuda::ContextHandle threads_context() {
    cuda::ContextHandle context = nullptr;
    check(driver().cuCtxGetCurrent(&context), kAction);
    return context;
  }

  static void use(Device device) {
    EXPECT_TRUE(has_values(asarray({1.f, 2.f}, {.device = device}) + 1, {2, 3}));
    empty_cache(device);
  }
};

TEST_F(GpuPair, AThreadWithNoContextIsLeftWithNone) {
  std::async(std::launch::async, [] {
    for (const Device device : {kSecond, kGpu}) {
      use(device);
      EXPECT_EQ(threads_context(), nullptr) << device;
    }
  }).get();
}

TEST_F(GpuPair, AFrameworksContextStaysCurrent) {
  const cuda::Context::Current current(framework());
  const cuda::ContextHandle before = threads_context();
  use(kSecond);
  EXPECT_EQ(threads_context(), before);
}

TEST_F(GpuPair, AStreamServesOnlyItsOwnGpu) {
  const Tensor x = asarray({1.f, 2.f}, {.device = kSecond});
  const auto replay = backend_for(kSecond).record([] {});
  const cuda::Context::Current current(framework());
  const cuda::ContextHandle before = threads_context();
  {
    const OwnStream stream;
    const ScopedContext scoped(stream.context());
    const std::function<void()> refused[] = {[&] { x + 1; }, [&] { assign(x, 0); },
                                             [&] { host(x); }, [&] { synchronize(kSecond); },
                                             replay};
    for (const auto& work : refused) {
      EXPECT_FAILS(InvalidArgument, work(), "cuda:1", "stream belongs to cuda:0");
      EXPECT_EQ(threads_context(), before);
    }
    use(kGpu);
  }
  EXPECT_TRUE(has_values(x, {1, 2}));
}

}  // namespace
}  // namespace tenfuse::test
