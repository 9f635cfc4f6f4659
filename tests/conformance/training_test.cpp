// Random tensors, optimizers and captured steps.

#include <algorithm>
#include <cmath>

#include "conformance/device_test.hpp"

namespace tenfuse::test {
namespace {

constexpr int64_t kDraws = 40'000;

double moment(const Tensor& x, int power) {
  double total = 0;
  for (const double value : host(x).values) total += std::pow(value, power);
  return total / static_cast<double>(x.size());
}

/// Five standard errors of the mean of `kDraws` values of this variance.
double five_sigma(double variance) { return 5 * std::sqrt(variance / kDraws); }

CONFORMANCE_SUITE(Random, cases(floats()));

TEST_P(Random, UniformFillsTheHalfOpenInterval) {
  const Tensor x = rand({kDraws}, on(), Generator(3));
  const auto [low, high] = std::ranges::minmax(host(x).values);
  EXPECT_EQ(x.dtype(), dtype());
  EXPECT_GE(low, 0);
  EXPECT_LT(high, 1);
  EXPECT_NEAR(moment(x, 1), 1.0 / 2, five_sigma(1.0 / 12));
  EXPECT_NEAR(moment(x, 2), 1.0 / 3, five_sigma(4.0 / 45));
}

TEST_P(Random, UniformIsTheSameOnEveryDevice) {
  EXPECT_TRUE(
      same_bits(rand({33, 67}, on(), Generator(3)), rand({33, 67}, {dtype()}, Generator(3))));
}

TEST_P(Random, NormalHasItsMoments) {
  const Tensor x = randn({kDraws}, on(), Generator(3));
  EXPECT_NEAR(moment(x, 1), 0, five_sigma(1));
  EXPECT_NEAR(moment(x, 2), 1, five_sigma(2));
  EXPECT_NEAR(moment(x, 4), 3, five_sigma(96));
}

TEST_P(Random, ASeedRepeatsAndAStreamMovesOn) {
  const Generator generator(3);
  const Tensor first = randn({64}, on(), generator);
  EXPECT_FALSE(same_bits(randn({64}, on(), generator), first));
  EXPECT_FALSE(same_bits(randn({64}, on(), Generator(4)), first));
  generator.manual_seed(3);
  EXPECT_TRUE(same_bits(randn({64}, on(), generator), first));
}

CONFORMANCE_SUITE(RandomBits, cases());

TEST_P(RandomBits, InAnExpressionAreTheTopOfThreefry) {
  const std::vector<int64_t> counters = {0, 1, -1, int64_t{1} << 40};
  constexpr int64_t kKey = 0x123456789abcdef;
  const Tensor y =
      fused_map([](const Expr& key, const Expr& counter) { return random_uniform(key, counter); },
                kKey, asarray(counters, {.device = device()}));
  std::vector<double> expected;
  expected.reserve(counters.size());
  for (const int64_t counter : counters) {
    expected.push_back(static_cast<double>(random_bits(kKey, counter) >> 40) * 0x1p-24);
  }
  EXPECT_TRUE(has_values(y, expected));
}

TEST_P(RandomBits, APermutationHoldsEachIndexOnce) {
  std::vector<double> values = host(randperm(1031, {.device = device()}, Generator(3))).values;
  EXPECT_FALSE(std::ranges::is_sorted(values));
  std::ranges::sort(values);
  for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(values[i], i);
}

/// The parameter after step `t`, from 1, given its gradient and the learning rate.
using Update = std::function<Array(const Array& parameter, const Array& grad, double lr, int t)>;

/// Four steps, with the learning rate halved after two.
void expect_steps(Inputs& inputs, const optim::Optimizer& optimizer, const Update& update) {
  const Tensor parameter = optimizer.parameters()[0];
  for (int t = 1; t <= 4; ++t) {
    if (t == 3) optimizer.set_lr(optimizer.lr() / 2);
    const Tensor g = inputs.normal(parameter.shape());
    const Array expected = update(host(parameter), host(g), optimizer.lr(), t);
    parameter.set_grad(g);
    optimizer.step();
    ASSERT_TRUE(matches(parameter, expected)) << "step " << t;
  }
}

CONFORMANCE_SUITE(Optimizer, cases(floats()));

TEST_P(Optimizer, SgdFollowsItsFormula) {
  for (const optim::SGDOptions& options :
       {optim::SGDOptions{.lr = 0.1},
        optim::SGDOptions{.lr = 0.1, .momentum = 0.9, .dampening = 0.3, .weight_decay = 0.05},
        optim::SGDOptions{.lr = 0.1, .momentum = 0.9, .nesterov = true}}) {
    Array velocity;
    expect_steps(
        *this, optim::SGD(leaves({normal({7, 37})}), options),
        [&](const Array& parameter, const Array& grad, double lr, int t) {
          const Array g = grad + options.weight_decay * parameter;
          velocity = t == 1 ? g : options.momentum * velocity + (1 - options.dampening) * g;
          return parameter - lr * (options.nesterov ? g + options.momentum * velocity : velocity);
        });
  }
}

TEST_P(Optimizer, AdamWFollowsItsFormula) {
  Array first;
  Array second;
  expect_steps(*this, optim::AdamW(leaves({normal({7, 37})}), {.lr = 0.1, .weight_decay = 0.2}),
               [&](const Array& parameter, const Array& grad, double lr, int t) {
                 first = 0.9 * first + (1 - 0.9) * grad;
                 second = 0.999 * second + (1 - 0.999) * grad * grad;
                 // In float64 this difference would lose three digits.
                 const auto correction = static_cast<double>(1 - powl(0.999, t));
                 const Array root = sqrt(second / correction) + 1e-8;
                 return parameter * (1 - lr * 0.2) - lr * (first / (1 - std::pow(0.9, t))) / root;
               });
}

/// A small classifier, with everything that one of its steps touches.
struct Trainer {
  explicit Trainer(const TensorOptions& on)
      : model(nn::Linear(24, 40, {.device = on.device}, Generator(1)), nn::GELU(),
              nn::Linear(40, 8, {.device = on.device}, Generator(2))),
        optimizer(model.parameters(), {.lr = 0.02}),
        x(empty({32, 24}, on)),
        target(empty({32}, {DType::Int64, on.device})),
        loss(empty({}, on)) {
    feed(0);
  }

  void feed(int batch) const {
    Inputs inputs(x.dtype(), x.device(), batch);
    assign(x, inputs.normal(x.shape()));
    assign(target, inputs.uniform(target.shape(), 0, 8, {.dtype = DType::Int64}));
  }

  void step() const {
    optimizer.zero_grad();
    const Tensor value = cross_entropy(model(x), target);
    value.backward();
    optimizer.step();
    assign(loss, value.detach());
  }

  nn::Sequential model;
  optim::AdamW optimizer;
  Tensor x;
  Tensor target;
  Tensor loss;
};

CONFORMANCE_SUITE(Training, cases({DType::Float32, DType::BFloat16}));

TEST_P(Training, LearnsABatchByHeart) {
  const Trainer trainer(on());
  trainer.step();
  EXPECT_NEAR(trainer.loss.item(), std::log(8.0), 0.2);
  for (int step = 0; step < 30; ++step) trainer.step();
  EXPECT_LT(trainer.loss.item(), 0.05);
}

TEST_P(Training, AReplayedStepHasTheBitsOfACalledOne) {
  const Trainer called(on());
  const Trainer replayed(on());
  called.step();
  const Graph graph = capture([&] { replayed.step(); }, device());
  for (int batch = 1; batch <= 4; ++batch) {
    for (const Trainer* trainer : {&called, &replayed}) {
      trainer->feed(batch);
      trainer->optimizer.set_lr(0.02 / batch);
    }
    called.step();
    graph.replay();
    ASSERT_TRUE(same_bits(replayed.loss, called.loss)) << "batch " << batch;
  }
  for (size_t i = 0; i < called.model.parameters().size(); ++i) {
    EXPECT_TRUE(same_bits(replayed.model.parameters()[i], called.model.parameters()[i]));
  }
}

CONFORMANCE_SUITE(Capture, cases());

TEST_P(Capture, RunsTheStepOnceAndOnEachReplay) {
  Tensor count = tensor({0});
  const Graph graph = capture([&] { count += 1; }, device());
  EXPECT_TRUE(has_values(count, {1}));
  graph.replay();
  graph.replay();
  EXPECT_TRUE(has_values(count, {3}));
}

TEST_P(Capture, KeepsItsTemporariesFromOtherTensors) {
  const Tensor x = tensor({1, 2});
  const Graph graph = capture([&] { assign(x, (x + 1) * 2); }, device());
  Tensors others;
  for (int i = 0; i < 8; ++i) others.push_back(tensor({7, 7}));
  graph.replay();
  EXPECT_TRUE(has_values(x, {10, 14}));
  for (const Tensor& other : others) EXPECT_TRUE(has_values(other, {7, 7}));
}

TEST_P(Capture, AGeneratorMovesOn) {
  const Generator called(5);
  const Generator replayed(5);
  const Tensor x = empty({37}, on());
  const Graph graph = capture([&] { assign(x, rand({37}, on(), replayed)); }, device());
  for (int draw = 0; draw < 3; ++draw) {
    EXPECT_TRUE(same_bits(x, rand({37}, on(), called))) << "draw " << draw;
    graph.replay();
  }
}

TEST_P(Capture, ReadingAResultIsRefusedAndTheDeviceStaysUsable) {
  if (device().type() != DeviceType::Cuda) GTEST_SKIP() << "only CUDA records a graph";
  const Tensor x = tensor({1});
  EXPECT_FAILS(InvalidArgument, capture([&] { (x + x).item(); }, device()), "capture");
  EXPECT_TRUE(has_values(x + x, {2}));
}

}  // namespace
}  // namespace tenfuse::test
