#include <algorithm>

#include "support/formula.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

std::vector<std::string> keys(const nn::Module& module) {
  std::vector<std::string> names;
  for (const auto& [key, parameter] : module.named_parameters()) names.push_back(key);
  return names;
}

nn::Sequential model(uint64_t seed) {
  const Generator generator(seed);
  const nn::Linear first(5, 7, {}, generator);
  return nn::Sequential(first, nn::GELU(), nn::Linear(7, 3, {.bias = false}, generator));
}

TEST(Linear, StartsUniformWithinTheRootOfItsFanIn) {
  const nn::Linear layer(100, 200, {}, Generator(1));
  EXPECT_EQ(layer.weight().shape(), (Shape{200, 100}));
  for (const Tensor& parameter : layer.parameters()) {
    const auto [low, high] = std::ranges::minmax(host(parameter).values);
    EXPECT_NEAR(low, -0.095, 0.0050001);
    EXPECT_NEAR(high, 0.095, 0.0050001);
    EXPECT_TRUE(parameter.is_leaf() && parameter.requires_grad());
  }
  EXPECT_TRUE(same_bits(layer.weight(), nn::Linear(100, 200, {}, Generator(1)).weight()));
}

TEST(Linear, WithNoInputsGivesAFiniteBias) {
  EXPECT_TRUE(has_values(nn::Linear(0, 2)(empty({1, 0})), {0, 0}));
}

TEST(Linear, RefusesBadSizesAndDTypes) {
  EXPECT_FAILS(InvalidArgument, nn::Linear(-1, 2));
  EXPECT_FAILS(DTypeMismatch, nn::Linear(2, 2, {.dtype = DType::Int32}), "int32");
  EXPECT_FAILS(ShapeMismatch, nn::Linear(2, 3)(ones({4, 5})), "[4, 5]", "[3, 2]");
}

TEST(Linear, KeepsMasterWeightsBehindAHalfInput) {
  const nn::Linear layer(5, 7, {.activation = Activation::Tanh});
  const Tensor x = Inputs(DType::BFloat16).normal({3, 5});
  const Tensor y = layer(x);
  EXPECT_EQ(y.dtype(), DType::BFloat16);
  EXPECT_TRUE(matches(y, linear(host(x), astype(host(layer.weight()), DType::BFloat16),
                                astype(host(layer.bias()), DType::BFloat16), Activation::Tanh)));
  sum(y).backward();
  EXPECT_EQ(layer.weight().grad().dtype(), DType::Float32);
}

TEST(Sequential, HasPyTorchsKeys) {
  EXPECT_EQ(keys(model(1)), (std::vector<std::string>{"0.weight", "0.bias", "2.weight"}));
  EXPECT_EQ(keys(nn::Sequential(nn::ReLU(), model(1))).front(), "1.0.weight");
}

TEST(Sequential, FusesALayerWithTheActivationAfterIt) {
  const nn::Sequential network = model(1);
  const Tensors p = network.parameters();
  const Tensor x = Inputs().normal({4, 5});
  Tensor y;
  EXPECT_EQ(launches([&] { y = network(x); }), 2);
  EXPECT_TRUE(
      matches(y, linear(linear(host(x), host(p[0]), host(p[1]), Activation::Gelu), host(p[2]))));
}

TEST(Sequential, AppliesEveryActivationInARow) {
  const nn::Linear layer(5, 7, {.activation = Activation::Tanh});
  const Tensor x = Inputs().normal({4, 5});
  const Array first = linear(host(x), host(layer.weight()), host(layer.bias()), Activation::Tanh);
  EXPECT_TRUE(matches(nn::Sequential(layer, nn::ReLU(), nn::Sigmoid())(x), sigmoid(relu(first))));
  EXPECT_TRUE(same_bits(nn::Sequential()(x), x));
}

TEST(Sequential, CallsTheForwardOfADerivedLayer) {
  struct Doubling : nn::Linear {
    Doubling() : Linear(2, 2) {}
    Tensor forward(const Tensor& x) const override { return Linear::forward(x) * 2; }
  };
  const Doubling layer;
  EXPECT_TRUE(
      matches(nn::Sequential(layer, nn::Tanh())(ones({1, 2})), tanh(host(layer(ones({1, 2}))))));
}

TEST(Sequential, ListsASharedParameterOnce) {
  const nn::Linear layer(3, 3);
  EXPECT_EQ(nn::Sequential(layer, layer).parameters().size(), 2);
  EXPECT_EQ(nn::Sequential(layer, layer).state_dict().size(), 4);
  EXPECT_FAILS(InvalidArgument, nn::Sequential().append(nullptr));
}

TEST(Module, ZeroGradClearsEveryGradient) {
  const nn::Sequential network = model(1);
  sum(network(ones({1, 5}))).backward();
  network.zero_grad();
  for (const Tensor& parameter : network.parameters()) EXPECT_FALSE(parameter.grad().defined());
}

TEST(Module, LoadsAStateIntoTheParametersThatItHas) {
  const nn::Sequential source = model(1);
  const nn::Sequential target = model(2);
  const Tensor weight = target.parameters()[0];
  target.load_state_dict(source.state_dict());
  EXPECT_TRUE(same_bits(weight, source.parameters()[0]));
  EXPECT_NE(weight.storage(), source.parameters()[0].storage());
  EXPECT_TRUE(weight.requires_grad());
  EXPECT_TRUE(same_bits(target(ones({1, 5})), source(ones({1, 5}))));
}

TEST(Module, ABadStateIsNamedAndChangesNothing) {
  const nn::Sequential target = model(2);
  auto state = model(1).state_dict();
  state["extra"] = ones({1});
  EXPECT_FAILS(InvalidArgument, target.load_state_dict(state), "extra");
  state.erase("extra");
  state["2.weight"] = ones({7});
  EXPECT_FAILS(ShapeMismatch, target.load_state_dict(state), "2.weight", "[7]", "[3, 7]");
  state.erase("2.weight");
  EXPECT_FAILS(InvalidArgument, target.load_state_dict(state), "2.weight");
  EXPECT_TRUE(same_bits(target.parameters()[0], model(2).parameters()[0]));
}

Tensor parameter_with_gradient() {
  const Tensor parameter = asarray({1.0, -2.0}, {.requires_grad = true});
  parameter.set_grad(asarray({0.5, 4.0}));
  return parameter;
}

TEST(Optimizer, LeavesAParameterWithNoGradientAloneAndItsStepsUncounted) {
  const Tensor busy = parameter_with_gradient();
  const Tensor late = asarray({1.0, -2.0}, {.requires_grad = true});
  const optim::AdamW optimizer({busy, late}, {.lr = 0.1, .weight_decay = 0.5});
  optimizer.step();
  EXPECT_TRUE(has_values(late, {1, -2}));
  const Tensor after_one_step = clone(busy.detach());
  EXPECT_TRUE(has_values(after_one_step, {0.85, -2}, 1e-8));
  late.set_grad(busy.grad());
  optimizer.step();
  EXPECT_TRUE(same_bits(late, after_one_step));
  optimizer.zero_grad();
  EXPECT_FALSE(busy.grad().defined());
}

TEST(Optimizer, TakesOneKernelPerParameter) {
  const Tensors parameters = {parameter_with_gradient(), parameter_with_gradient(),
                              parameter_with_gradient(), parameter_with_gradient()};
  const optim::Optimizer optimizers[] = {optim::SGD(parameters, {.momentum = 0.9}),
                                         optim::AdamW(parameters)};
  for (const optim::Optimizer& optimizer : optimizers) {
    optimizer.step();
    // One more may count the step.
    EXPECT_LE(launches([&] { optimizer.step(); }), 5);
  }
}

TEST(Optimizer, UpdatesAStridedParameter) {
  const Tensor weight = asarray({1.0, 2.0, 3.0, 4.0});
  const Tensor parameter = slice(weight, 0, {}, {}, -2).set_requires_grad();
  parameter.set_grad(asarray({1.0, 2.0}));
  optim::SGD({parameter}, {.lr = 1, .momentum = 0.5}).step();
  EXPECT_TRUE(has_values(weight, {1, 0, 3, 3}));
}

TEST(Optimizer, RefusesSettingsOutOfRange) {
  const Tensors p = {parameter_with_gradient()};
  EXPECT_FAILS(InvalidArgument, optim::SGD(p, {.lr = -1}), "SGD", "lr");
  EXPECT_FAILS(InvalidArgument, optim::SGD(p, {.lr = kNaN}), "lr");
  EXPECT_FAILS(InvalidArgument, optim::SGD(p, {.momentum = -1}), "momentum");
  EXPECT_FAILS(InvalidArgument, optim::SGD(p, {.nesterov = true}), "momentum");
  EXPECT_FAILS(InvalidArgument, optim::AdamW(p, {.betas = {0.9, 1}}), "AdamW", "beta");
  EXPECT_FAILS(InvalidArgument, optim::AdamW(p, {.eps = -1}), "eps");
  EXPECT_FAILS(InvalidArgument, optim::AdamW(p, {.weight_decay = -1}), "weight_decay");
  EXPECT_FAILS(InvalidArgument, optim::AdamW(p).set_lr(-1), "lr");
}

TEST(Optimizer, RefusesWhatIsNoFloatingLeaf) {
  EXPECT_FAILS(InvalidArgument, optim::SGD({parameter_with_gradient() * 2}), "leaf");
  EXPECT_FAILS(InvalidArgument, optim::SGD({ones({1}, {DType::Int32})}));
  EXPECT_FAILS(InvalidArgument, optim::SGD({Tensor()}));
}

}  // namespace
}  // namespace tenfuse::test
