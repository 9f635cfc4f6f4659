// Backends from outside the library: the registry, the CPU round trip and execution contexts.

#include <algorithm>
#include <cstring>
#include <thread>

#include "support/formula.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

using Bytes = std::vector<std::byte>;

/// The three required methods. Its handles are no addresses, so nothing can go round them.
class MemoryOnly : public Backend {
 public:
  Buffer allocate(int64_t bytes) override {
    return std::make_shared<Bytes>(bytes, std::byte{0xff});
  }

  void upload(const void* source, Storage& target, int64_t byte_offset, int64_t bytes) override {
    std::memcpy(at(target, byte_offset, bytes), source, bytes);
  }

  void download(Storage& source, int64_t byte_offset, void* target, int64_t bytes) override {
    std::memcpy(target, at(source, byte_offset, bytes), bytes);
  }

 protected:
  static std::byte* at(Storage& storage, int64_t byte_offset, int64_t bytes) {
    Bytes& memory = *static_cast<Bytes*>(storage.handle());
    if (byte_offset < 0 || byte_offset + bytes > std::ssize(memory)) {
      throw std::out_of_range("outside the storage");
    }
    return memory.data() + byte_offset;
  }
};

/// Has a kernel for float32 sums, and for nothing else.
class Summing : public MemoryOnly {
 public:
  void reduce(const ReduceDesc& desc) override {
    if (desc.op != ReduceOp::Sum || desc.input.dtype != DType::Float32)
      return Backend::reduce(desc);
    ++sums;
    for (int64_t outer = 0; outer < desc.input.shape[0]; ++outer) {
      for (int64_t inner = 0; inner < desc.input.shape[2]; ++inner) {
        float total = 0;
        for (int64_t i = 0; i < desc.input.shape[1]; ++i)
          total += element(desc.input, {outer, i, inner});
        element(desc.output, {outer, 0, inner}) = total;
      }
    }
  }

  int sums = 0;

 private:
  static float& element(const View& view, const Shape& index) {
    int64_t offset = view.byte_offset;
    for (int64_t axis = 0; axis < index.size(); ++axis)
      offset += 4 * index[axis] * view.strides[axis];
    return *reinterpret_cast<float*>(at(*view.storage, offset, 4));
  }
};

class CustomBackend : public testing::Test, public Inputs {
 protected:
  CustomBackend() : Inputs(DType::Float32, "custom") {
    register_backend("custom", backend);
    reset_stats();
  }

  const std::shared_ptr<Summing> backend = std::make_shared<Summing>();
  const TensorOptions there = {.device = "custom"};
};

TEST_F(CustomBackend, IsUsedForWhatItHas) {
  EXPECT_TRUE(has_values(sum(tensor({2, 2}, {1, 2, 3, 4}), 0), {4, 6}));
  EXPECT_EQ(backend->sums, 1);
  EXPECT_EQ(stats().launches, 1);
  EXPECT_EQ(stats().cpu_fallbacks, 0);
}

TEST_F(CustomBackend, FallsBackForWhatItLacksAndThatIsCounted) {
  const Tensor y = max(tensor({2, 2}, {1, 4, 3, 2}), 0);
  EXPECT_EQ(y.device(), Device("custom"));
  EXPECT_TRUE(has_values(y, {3, 4}));
  EXPECT_EQ(backend->sums, 0);
  EXPECT_EQ(stats().launches, 1);
  EXPECT_EQ(stats().cpu_fallbacks, 1);
}

TEST_F(CustomBackend, EveryKernelFallsBackInEveryLayout) {
  const Formula formula = [](const auto& in) {
    const auto y = softmax(linear(in[0], in[1], in[2], Activation::Gelu));
    return index_select(y, 0, in[3]) * reduce(ReduceOp::Max, in[2], Shape{0});
  };
  for (const Layout layout : kLayouts) {
    const Draw draw = {.layout = layout};
    const Tensor x = normal({3, 5}, draw);
    EXPECT_TRUE(gradients_match(
        formula, {x, normal({4, 5}, draw), normal({4}), tensor({2, 0, 2}, {DType::Int64, layout})}))
        << name(layout);
    EXPECT_TRUE(equals(argmax(x, 1), argmax(host(x), 1)));
  }
}

TEST_F(CustomBackend, AFallbackKeepsTheGapsOfItsOutput) {
  const Tensor x = tensor({0, 1, 2, 3, 4});
  Tensor odd = slice(x, 0, 1, {}, 2);
  odd *= 10;
  EXPECT_TRUE(has_values(x, {0, 10, 2, 30, 4}));
}

TEST_F(CustomBackend, KernelsThatReadNoMemoryFallBack) {
  EXPECT_TRUE(has_values(arange(0, 3, 1, there), {0, 1, 2}));
  EXPECT_TRUE(same_bits(rand({5}, there, Generator(1)), rand({5}, {}, Generator(1))));
  EXPECT_TRUE(has_values(matmul(empty({1, 0}, there), empty({0, 2}, there)), {0, 0}));
}

TEST_F(CustomBackend, PlansAndCapturesWorkWithoutItsHelp) {
  const Tensor a = normal({2, 4});
  const Tensor b = normal({4, 3});
  GemmPlan plan({.m = 2, .n = 3, .k = 4, .device = "custom"});
  plan.pack_weight(b);
  EXPECT_TRUE(matches(plan.run(a), matmul(host(a), host(b))));
  Tensor count = tensor({0});
  capture([&] { count += 1; }, "custom").replay();
  EXPECT_TRUE(has_values(count, {2}));
}

TEST_F(CustomBackend, ItsMemoryHasNoAddress) {
  EXPECT_FAILS(InvalidArgument, normal({2}).data(), "custom:0");
}

TEST_F(CustomBackend, OperandsMustShareADevice) {
  const Tensor here = ones({2, 2});
  const Tensor away = normal({2, 2});
  const Tensor index = asarray<int64_t>({0, 1});
  EXPECT_FAILS(DeviceMismatch, here + away, "add: ", "cpu", "custom:0");
  EXPECT_FAILS(DeviceMismatch, where(here > 0, away, 0), "where: ");
  EXPECT_FAILS(DeviceMismatch, matmul(here, away), "matmul: ", "cpu", "custom:0");
  EXPECT_FAILS(DeviceMismatch, linear(away, away, ones({2})), "linear: ");
  EXPECT_FAILS(DeviceMismatch, gemm(away, away, {.out = here}), "gemm: ");
  EXPECT_FAILS(DeviceMismatch, mlp(away, away, {}, here, {}, Activation::Relu), "mlp: ");
  EXPECT_FAILS(DeviceMismatch, softmax_bwd(here, away), "softmax_bwd: ");
  EXPECT_FAILS(DeviceMismatch, index_select(away, 0, index), "index_select: ");
  EXPECT_FAILS(DeviceMismatch, index_add(here, 0, index, away), "index_add: ");
  EXPECT_FAILS(DeviceMismatch, cross_entropy(away, index), "cross_entropy: ");
  EXPECT_FAILS(DeviceMismatch, exp(leaves({away})[0]).backward(here), "backward: ");
  EXPECT_FAILS(DeviceMismatch, GemmPlan({.m = 2, .n = 2, .k = 2}).run(away, away));
}

TEST_F(CustomBackend, ALaterOneTakesItsPlace) {
  const Tensor x = tensor({1, 2});
  register_backend("custom", std::make_shared<MemoryOnly>());
  EXPECT_TRUE(has_values(sum(x), {3}));
  EXPECT_EQ(backend->sums, 0);
}

/// Notes what it is asked for, and leaves the work to the CPU.
struct Watching : MemoryOnly {
  void map(const MapDesc& desc) override {
    shape = desc.shape;
    program = desc.program;
    Backend::map(desc);
  }
  void gemm(const GemmDesc& desc) override {
    shape = desc.a.shape;
    program = desc.program;
    Backend::gemm(desc);
  }
  void reduce(const ReduceDesc& desc) override {
    const DType input = desc.input.dtype;
    EXPECT_TRUE(desc.output.dtype == input || desc.output.dtype == compute_type(input))
        << input << " is reduced to " << desc.output.dtype;
    Backend::reduce(desc);
  }

  Shape shape;
  std::optional<Program> program;
};

class Descriptors : public testing::Test, public Inputs {
 protected:
  Descriptors() : Inputs(DType::BFloat16, "custom") { register_backend("custom", seen); }

  const std::shared_ptr<Watching> seen = std::make_shared<Watching>();
};

TEST_F(Descriptors, AMapsAxesAreMergedAsFarAsPossible) {
  exp(normal({2, 3, 4}));
  EXPECT_EQ(seen->shape, (Shape{24}));
  add(normal({2, 3, 1, 4}), normal({4}));
  EXPECT_EQ(seen->shape, (Shape{6, 4}));
  exp(normal({}));
  EXPECT_EQ(seen->shape, (Shape{1}));
}

TEST_F(Descriptors, ABatchThatSharesItsWeightIsOneGemm) {
  linear(normal({2, 3, 4, 5}), normal({6, 5}), normal({6}));
  EXPECT_EQ(seen->shape, (Shape{24, 5}));
  matmul(normal({2, 3, 4, 5}), normal({2, 3, 5, 6}));
  EXPECT_EQ(seen->shape, (Shape{6, 4, 5}));
}

TEST_F(Descriptors, NoReductionNarrowsItsInput) {
  const Tensor x = normal({3, 4, 5});
  EXPECT_TRUE(matches(sum(x, {0, 2}), sum(host(x), {0, 2})));
}

TEST_F(Descriptors, NumbersAndSizesAreNoPartOfAProgram) {
  const auto program_for = [&](double scale, int64_t size) {
    fused_map([=](const Expr& x) { return tanh(x * scale); }, normal({size}));
    return seen->program;
  };
  EXPECT_EQ(program_for(0.5, 3), program_for(1, 70));
}

TEST_F(Descriptors, ALambdaIsTheProgramOfTheBuiltInThatItSpells) {
  const Tensors in = {normal({2, 3}), normal({3, 4}), normal({4})};
  const auto text = [&] { return testing::PrintToString(seen->program); };
  matmul_bias_activation(in[0], in[1], in[2], Activation::Gelu);
  const std::string built_in = text();
  fused_matmul(
      in[0], in[1], [](const Expr& acc, const Expr& bias) { return gelu(acc + bias); }, in[2]);
  EXPECT_EQ(text(), built_in);
}

TEST_F(Descriptors, ARepeatedSubexpressionIsComputedOnce) {
  fused_map([](const Expr& x, const Expr& y) { return exp(x + y) / exp(y + x); }, normal({2}),
            normal({2}));
  EXPECT_EQ(testing::PrintToString(seen->program), "(t0 = exp(x0 + x1)\ny0 = t0 / t0\n)");
}

TEST(Registry, ListsEachDeviceOnceInOrder) {
  std::vector<std::thread> threads;
  for (const int index : {9, 7, 8, 7}) {
    threads.emplace_back([=] {
      register_backend({DeviceType::Custom, index}, std::make_shared<MemoryOnly>());
    });
  }
  for (std::thread& thread : threads) thread.join();
  const std::vector<Device> devices = registered_devices();
  EXPECT_EQ(devices.front(), Device("cpu"));
  EXPECT_TRUE(std::ranges::is_sorted(devices));
  EXPECT_EQ(std::vector(devices.end() - 3, devices.end()),
            (std::vector<Device>{"custom:7", "custom:8", "custom:9"}));
}

TEST(Registry, AnAbsentDeviceIsUnavailable) {
  EXPECT_FAILS(BackendUnavailable, backend_for("custom:99"), "custom:99", "register_backend");
  EXPECT_FAILS(BackendUnavailable, zeros({0}, {.device = "cuda:99"}));
  EXPECT_FAILS(BackendUnavailable, ones({1}).to("webgpu:99"));
  EXPECT_FAILS(InvalidArgument, register_backend("custom:99", nullptr), "register_backend: ");
}

TEST(Registry, ReportsSayWhatEachDeviceIsOrWhyItIsMissing) {
  const std::vector<DeviceReport> reports = device_reports();
  for (const Device device : {"cpu", "cuda", "webgpu"}) {
    const auto report = std::ranges::find(reports, device, &DeviceReport::device);
    ASSERT_NE(report, reports.end()) << device;
    EXPECT_NE(report->detail, "");
  }
  EXPECT_FALSE(backend_for(best_device()).is_emulated());
}

TEST(ExecutionContext, SuppliesThisThreadsMemoryWhileItLasts) {
  const Tensor x = ones({3});
  int calls = 0;
  {
    const ScopedContext context({.allocate = [&](Device device, int64_t bytes) {
      ++calls;
      return backend_for(device).allocate(bytes);
    }});
    EXPECT_TRUE(has_values(x + x, {2, 2, 2}));
    EXPECT_EQ(calls, 1);
    std::thread([&] { exp(x); }).join();
  }
  exp(x);
  EXPECT_EQ(calls, 1);
}

TEST(ExecutionContext, Nests) {
  int outer = 0;
  int inner = 0;
  const ScopedContext first({.stream = &outer});
  {
    const ScopedContext second({.stream = &inner});
    EXPECT_EQ(current_context().stream, &inner);
  }
  EXPECT_EQ(current_context().stream, &outer);
}

TEST(PlanMatmul, BroadcastsBatchesByZeroStrides) {
  const MatmulPlan plan = plan_matmul({5, 1, 7, 9}, {3, 9, 4});
  EXPECT_EQ(plan.batch_shape, (Shape{5, 3}));
  EXPECT_EQ((Shape{plan.batch, plan.m, plan.k, plan.n}), (Shape{15, 7, 9, 4}));
  EXPECT_EQ(plan.a_batch_strides, (Strides{63, 0}));
  EXPECT_EQ(plan.b_batch_strides, (Strides{0, 36}));
  EXPECT_EQ(plan.out_shape, (Shape{5, 3, 7, 4}));
}

TEST(PlanMatmul, DropsTheAxesThatVectorsLack) {
  EXPECT_EQ(plan_matmul({9}, {9}).out_shape, Shape());
  EXPECT_EQ(plan_matmul({9}, {3, 9, 4}).out_shape, (Shape{3, 4}));
  EXPECT_EQ(plan_matmul({3, 7, 9}, {9}).out_shape, (Shape{3, 7}));
  EXPECT_EQ(plan_matmul({0, 7, 9}, {1, 9, 4}).batch, 0);
}

TEST(PlanMatmul, SaysWhatWouldFit) {
  EXPECT_FAILS(ShapeMismatch, plan_matmul({8, 64}, {32, 10}),
               "matmul: inner sizes differ: a is [8, 64], b is [32, 10]; b needs 64 rows");
  EXPECT_FAILS(ShapeMismatch, plan_matmul({}, {3}, "gemm"), "gemm: ");
  EXPECT_FAILS(BroadcastIncompatible, plan_matmul({2, 3, 4}, {5, 4, 3}), "matmul: ");
  EXPECT_FAILS(InvalidArgument, plan_matmul({3, -4}, {-4, 3}));
}

TEST(EpilogueKind, KnowsItsBiasAndActivation) {
  EXPECT_FALSE(EpilogueKind(EpilogueKind::Identity).requires_bias());
  EXPECT_TRUE(EpilogueKind(EpilogueKind::BiasResidual).requires_bias());
  EXPECT_EQ(EpilogueKind(EpilogueKind::Bias).activation(), Activation::None);
  EXPECT_EQ(EpilogueKind(EpilogueKind::BiasGeluTanh).activation(), Activation::GeluTanh);
  EXPECT_EQ(EpilogueKind(EpilogueKind::BiasTanh).activation(), Activation::Tanh);
  EXPECT_EQ(name(EpilogueKind::BiasSilu), "BiasSilu");
}

}  // namespace
}  // namespace tenfuse::test
