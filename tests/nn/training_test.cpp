// What C++ has of its own. The Python tests cover the code that the two share.

#include <atomic>
#include <thread>

#include "support/assertions.hpp"
#include "tenfuse/autograd.hpp"
#include "tenfuse/backend.hpp"
#include "tenfuse/capture.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/nn.hpp"
#include "tenfuse/nn/lora.hpp"
#include "tenfuse/ops/checkpoint.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/function.hpp"
#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/ops/views.hpp"
#include "tenfuse/optim.hpp"

namespace tenfuse::test {
namespace {

struct Gate : nn::Module {
  nn::Linear inner = register_module("inner", nn::Linear(2, 2));
  Tensor count = register_buffer("count", zeros({}, {DType::Int64}));
  Tensor mask = register_buffer("mask", ones({2}), false);

  using Module::forward;
  Tensor forward(const Tensor& x, const Tensor& skip) const { return inner(x) * mask + skip; }
};

struct Model : nn::Module {
  nn::ModuleList gates = register_module("gates", nn::ModuleList());
  Model() { gates.append(Gate()); }
};

TEST(Module, ReachesEveryChildThroughItsHandle) {
  const Model model;
  const Gate& gate = model.gates.at<Gate>(-1);
  std::string keys;
  for (const auto& [key, tensor] : model.state_dict()) keys += key + ' ';
  EXPECT_EQ(keys, "gates.0.count gates.0.inner.bias gates.0.inner.weight ");
  EXPECT_EQ(model.buffers().size(), 2);
  model.eval();
  EXPECT_FALSE(gate.inner.training());
  model.to(DType::Float64);
  const Tensor x = ones({2}, {DType::Float64});
  EXPECT_EQ(gate.mask.dtype(), DType::Float64);
  EXPECT_EQ(gate.count.dtype(), DType::Int64);
  EXPECT_TRUE(gate.forward(x, x).requires_grad());
  model.set_requires_grad(false);
  EXPECT_FALSE(gate.forward(x, x).requires_grad());
  EXPECT_EQ(model.load_state_dict({}, false).missing_keys.size(), 3);
}

TEST(Module, RefusesWhatItCannotDo) {
  Model model;
  EXPECT_FAILS(NotImplemented, model(ones({2})));
  EXPECT_FAILS(IndexOutOfRange, model.gates[1]);
  EXPECT_FAILS(InvalidArgument, model.gates.at<nn::Linear>(0), "type");
  EXPECT_FAILS(InvalidArgument, model.gates.append(model), "itself");
}

TEST(Module, KeepsItsStateOutOfRecordedUpdates) {
  Gate gate;
  gate.set_requires_grad(false);
  const Tensor step = nn::Parameter(ones({2}, {.requires_grad = true}) * 2);
  ASSERT_TRUE(step.is_leaf() && step.requires_grad());
  Tensor bias = gate.inner.bias();
  EXPECT_FAILS(InvalidArgument, bias += step, "frozen", "no_grad");
  EXPECT_FAILS(InvalidArgument, gate.mask += step, "buffer", "no_grad");
  const auto guard = no_grad();
  gate.mask += step;
  EXPECT_TRUE(has_values(gate.buffers()[1], {3, 3}));
}

TEST(Module, CanBeConvertedWhileAnotherThreadRunsIt) {
  const nn::Sequential model(nn::Linear(32, 64), nn::GELU(), nn::Linear(64, 4));
  const Tensor x = randn({8, 32});
  const double expected = sum(model(x)).item();
  std::atomic<bool> done = false;
  std::atomic<int> runs = 0;
  std::thread runner([&] {
    for (; !done; ++runs) EXPECT_NEAR(sum(model(x)).item(), expected, 1e-4);
  });
  for (int i = 0; i < 100 || runs < 100; ++i) {
    model.to(DType::Float64);
    model.to(DType::Float32);
  }
  done = true;
  runner.join();
}

TEST(Optimizer, TakesNewOptionsAndParameters) {
  const Tensor first = nn::Parameter(asarray({1.0}));
  const Tensor second = nn::Parameter(asarray({1.0}));
  const optim::SGD optimizer({first}, {.lr = 0.5});
  optim::SGDOptions options = optimizer.options();
  options.weight_decay = 0.5;
  optimizer.set_options(options);
  optimizer.set_parameters({{first, second}});
  sum(first + second).backward();
  optimizer.step();
  EXPECT_TRUE(has_values(second, {0.25}));

  const optim::SGD other({first, second});
  other.load_state_dict(optimizer.state_dict());
  EXPECT_EQ(other.options().weight_decay, 0.5);
}

TEST(LoRALinear, AddsItsUpdateBeforeTheActivation) {
  const nn::LoRALinear layer(nn::Linear(2, 2), 1, 3);
  layer.load_state_dict({{"weight", reshape(asarray({1, 0, 0, 1}), {2, 2})},
                         {"bias", asarray({1, 1})},
                         {"lora_A", reshape(asarray({1, 2}), {1, 2})},
                         {"lora_B", reshape(asarray({1, -1}), {2, 1})}});
  const Tensor x = asarray({1.F, 2.F});
  EXPECT_TRUE(has_values(layer(x), {17, -12}));
  EXPECT_TRUE(has_values(layer.merge()(x), {17, -12}));
  Tensor y;
  EXPECT_EQ(launches([&] { y = nn::Sequential(layer, nn::ReLU())(x); }), 3);
  EXPECT_TRUE(has_values(y, {17, 0}));
  sum(y).backward();
  EXPECT_TRUE(has_values(layer.lora_a().grad(), {3, 6}));
  EXPECT_TRUE(has_values(layer.lora_b().grad(), {15, 0}));
  EXPECT_FALSE(layer.parameters()[0].grad().defined());
}

TEST(Function, RunsItsOwnBackwardAlsoInACheckpoint) {
  using Tensors = Function::Tensors;
  const Function reversed_square(
      "reversed_square",
      [](FunctionContext& context, const Tensors& inputs) {
        context.saved_tensors = inputs;
        return Tensors{inputs[0] * inputs[0]};
      },
      [](const FunctionContext& context, const Tensors& grads) {
        return Tensors{-2 * context.saved_tensors[0] * grads[0]};
      });
  const Tensor x = asarray({1.0, 3.0}, {.requires_grad = true});
  const auto block = [&](const Tensor& a, const Tensor& b) {
    return reversed_square.apply({a * b})[0];
  };
  sum(checkpoint(block, x, asarray({2.0, 1.0}))).backward();
  EXPECT_TRUE(has_values(x.grad(), {-8, -6}));
}

TEST(Capture, KeepsTheHostsThreads) {
  struct Recorder : Backend {
    Buffer allocate(int64_t /*bytes*/) override { return {}; }
    void upload(const void*, Storage&, int64_t, int64_t) override {}
    void download(Storage&, int64_t, void*, int64_t) override {}
    std::function<void()> record(const std::function<void()>& step) override {
      step();
      return [] {};
    }
  };
  register_backend("custom:7", std::make_shared<Recorder>());
  const ScopedContext host({.run_on_threads = [](void (*work)(void*), void* data) { work(data); }});
  bool kept = false;
  capture([&] { kept = current_context().allocate && current_context().run_on_threads; },
          "custom:7");
  EXPECT_TRUE(kept);
}

}  // namespace
}  // namespace tenfuse::test
