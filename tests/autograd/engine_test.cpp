#include <thread>

#include "support/formula.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

Tensor leaf(std::initializer_list<double> values) {
  return asarray(values, {.requires_grad = true});
}

TEST(Backward, AddsUpEveryPathAndEveryCall) {
  const Tensor x = leaf({1, 2});
  EXPECT_FALSE(x.grad().defined());
  const Tensor y = x * x;
  sum(y + y * x).backward();
  EXPECT_TRUE(has_values(x.grad(), {5, 16}));
  sum(x).backward();
  EXPECT_TRUE(has_values(x.grad(), {6, 17}));
  EXPECT_FALSE(y.grad().defined());
  EXPECT_FALSE(x.grad().requires_grad());
}

TEST(Backward, WorksOnALeafItself) {
  const Tensor x = leaf({3});
  x.backward();
  EXPECT_TRUE(has_values(x.grad(), {1}));
}

TEST(Backward, ACollectedGradientOwnsItsMemoryAndCanBeWritten) {
  const Tensor a = leaf({1, 2});
  const Tensor b = leaf({3, 4});
  const Tensor g = asarray({5.0, 6.0});
  (a + reshape(b, {2})).backward(g);
  assign(a.grad(), 0);
  EXPECT_TRUE(has_values(b.grad(), {5, 6}));
  assign(b.grad(), 0);
  EXPECT_TRUE(has_values(g, {5, 6}));

  const Tensor c = leaf({1, 2});
  sum(c).backward();
  assign(select(c.grad(), 0, 0), 7);
  EXPECT_TRUE(has_values(c.grad(), {7, 1}));
}

TEST(Backward, EqualComputedGradientsShareNoMemory) {
  const Tensor a = leaf({1, 2});
  const Tensor b = leaf({3, 4});
  sum(fused_map([](const Expr& u, const Expr& v) { return (u + v) * 2; }, a, b)).backward();
  assign(a.grad(), 0);
  EXPECT_TRUE(has_values(b.grad(), {2, 2}));
}

TEST(Backward, ChecksWhatItIsGiven) {
  const Tensor y = leaf({1, 2}) * 2;
  EXPECT_FAILS(InvalidArgument, ones({1}).backward(), "backward: ");
  EXPECT_FAILS(InvalidArgument, y.backward(), "backward: ", "[2]");
  EXPECT_FAILS(ShapeMismatch, y.backward(ones({3}, {DType::Float64})), "[3]", "[2]");
}

TEST(Backward, GivesEachLeafItsOwnDType) {
  const Tensor half = ones({2}, {.dtype = DType::Float16, .requires_grad = true});
  const Tensor wide = leaf({3, 4});
  sum(half + wide).backward();
  sum(half * wide).backward();
  EXPECT_EQ(half.grad().dtype(), DType::Float16);
  EXPECT_TRUE(has_values(half.grad(), {4, 5}));
}

TEST(Backward, FreesTheGraphUnlessToldToRetainIt) {
  const Tensor x = leaf({3});
  const Tensor y = x * x;
  y.backward({}, true);
  y.backward();
  EXPECT_TRUE(has_values(x.grad(), {12}));
  EXPECT_FAILS(InvalidArgument, y.backward(), "retain_graph");
}

TEST(Backward, ThreadsMayShareALeaf) {
  const Tensor x = leaf({1, 2});
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      for (int round = 0; round < 200; ++round) sum(x * x).backward();
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_TRUE(has_values(x.grad(), {1600, 3200}));
}

TEST(Grad, ReachesInnerTensorsAndLeavesCollectedGradientsAlone) {
  const Tensor x = leaf({3});
  const Tensor inner = x * 2;
  const Tensors gradients = grad(inner * inner, {inner, x, inner});
  EXPECT_TRUE(has_values(gradients[0], {12}));
  EXPECT_TRUE(has_values(gradients[1], {24}));
  EXPECT_TRUE(has_values(gradients[2], {12}));
  EXPECT_FALSE(gradients[1].requires_grad());
  EXPECT_FALSE(x.grad().defined());
}

TEST(Grad, RefusesAnInputThatTheResultDoesNotDependOn) {
  const Tensor x = leaf({3});
  EXPECT_FAILS(InvalidArgument, grad(x * 2, {leaf({1})}), "grad: ");
  EXPECT_FAILS(InvalidArgument, grad(x * 2, {ones({1})}), "grad: ");
}

TEST(Grad, CanBeTakenThreeTimes) {
  const Tensor x = leaf({2});
  Tensor y = pow(x, 5);
  for (const double expected : {80, 160, 240}) {
    y = grad(y, {x}, {}, true)[0];
    EXPECT_TRUE(has_values(y, {expected}, 1e-12));
  }
}

TEST(Grad, CreatesAGraphEvenUnderNoGrad) {
  const Tensor x = leaf({2});
  const Tensor y = x * x;
  const auto guard = no_grad();
  EXPECT_TRUE(grad(y, {x}, {}, true)[0].requires_grad());
  EXPECT_FALSE(is_grad_enabled());
}

TEST(GradMode, NestsAndBelongsToOneThread) {
  const Tensor x = leaf({1});
  {
    const auto guard = no_grad();
    EXPECT_FALSE((x * 2).requires_grad());
    EXPECT_FALSE(reshape(x, {1, 1}).requires_grad());
    std::thread([&] { EXPECT_TRUE((x * 2).requires_grad()); }).join();
    const GradMode again(true);
    EXPECT_TRUE((x * 2).requires_grad());
  }
  EXPECT_TRUE(is_grad_enabled());
}

TEST(Leaf, OnlyAFloatingLeafCanRequireAGradient) {
  EXPECT_FAILS(DTypeMismatch, ones({1}, {.dtype = DType::Int32, .requires_grad = true}), "int32");
  EXPECT_FAILS(InvalidArgument, (leaf({1}) * 2).set_requires_grad(false), "detach");
  EXPECT_FALSE(leaf({1}).astype(DType::Int32).requires_grad());
  EXPECT_FALSE(argmax(leaf({1})).requires_grad());
}

TEST(Leaf, AFrozenOrDetachedOneCollectsNothing) {
  const Tensor a = leaf({2});
  const Tensor b = leaf({3}).set_requires_grad(false);
  (a * a.detach() * b).backward();
  EXPECT_TRUE(has_values(a.grad(), {6}));
  EXPECT_FALSE(b.grad().defined());
}

TEST(Leaf, ItsGradientMustFitIt) {
  const Tensor x = leaf({1, 2});
  EXPECT_FAILS(ShapeMismatch, x.set_grad(ones({3}, {DType::Float64})), "[3]", "[2]");
  EXPECT_FAILS(DTypeMismatch, x.set_grad(ones({2})), "float32", "float64");
}

TEST(InPlace, EveryKindOfWriteToASavedTensorStopsBackward) {
  const std::function<void(Tensor)> writes[] = {
      [](Tensor saved) { saved += 1; },
      [](Tensor saved) {
        assign(matrix_transpose(saved), ones({2, 2}));
      },
      [](Tensor saved) { assign(select(saved, 0, 1), 0); },
      [](Tensor saved) {
        gemm(ones({2, 2}), ones({2, 2}), {.out = saved});
      },
      [](Tensor saved) {
        saved.set_requires_grad().set_grad(ones({2, 2}));
        optim::SGD({saved}).step();
      }};
  for (const auto& write : writes) {
    const Tensor factor = ones({2, 2});
    const Tensor y = sum(matmul(ones({2, 2}, {.requires_grad = true}), factor));
    write(factor);
    EXPECT_FAILS(InvalidArgument, y.backward(), "matmul", "in place");
  }
}

TEST(InPlace, ChangingASavedResultStopsBackward) {
  const Tensor y = exp(leaf({1}));
  assign(y.detach(), 0);
  EXPECT_FAILS(InvalidArgument, y.backward(), "exp", "in place");
}

TEST(InPlace, ChangingWhatBackwardDoesNotReadIsHarmless) {
  const Tensor x = leaf({1, 2});
  const Tensor shift = asarray({1.0, 1.0});
  const Tensor scale = asarray({3.0, 4.0});
  const Tensor shifted = x + shift;
  const Tensor y = sum(shifted * scale);
  assign(shift, 0);
  assign(shifted.detach(), 0);
  y.backward();
  EXPECT_TRUE(has_values(x.grad(), {3, 4}));
}

TEST(InPlace, OnATrackedResultIsRecorded) {
  const Tensor x = leaf({2});
  Tensor y = x * 3;
  y *= x;
  y.backward();
  EXPECT_TRUE(has_values(x.grad(), {12}));
  Tensor total = zeros({1}, {DType::Float64});
  const Tensor same = total;
  total += x;
  EXPECT_TRUE(same.requires_grad());
  EXPECT_TRUE(has_values(same, {2}));
}

TEST(InPlace, ThroughAViewIsRefusedWhereItsBaseWouldMissTheWrite) {
  const Tensor x = leaf({2});
  const Tensor base = zeros({2, 1}, {DType::Float64});
  Tensor row = select(base, 0, 1);
  EXPECT_FAILS(InvalidArgument, row += x, "add", "view");
  Tensor of_a_temporary = reshape(base + 1, {2});
  of_a_temporary += x;
  EXPECT_TRUE(has_values(of_a_temporary, {3, 3}));
}

TEST(InPlace, OnALeafNeedsNoGrad) {
  Tensor x = leaf({2});
  EXPECT_FAILS(InvalidArgument, x -= 1, "no_grad");
  EXPECT_FAILS(InvalidArgument, assign(x, 0), "no_grad");
  EXPECT_FAILS(InvalidArgument, assign(zeros({1}), x), "no_grad");
  const auto guard = no_grad();
  x -= 1;
  EXPECT_TRUE(has_values(x, {1}));
  EXPECT_TRUE(x.requires_grad());
}

TEST(Graph, AMillionOpsDeepIsRunAndFreed) {
  const Tensor x = leaf({1});
  Tensor y = x;
  for (int i = 0; i < 1'000'000; ++i) y = reshape(y, i % 2 == 0 ? Shape{1, 1} : Shape{1});
  y.backward();
  EXPECT_TRUE(has_values(x.grad(), {1}));
}

TEST(Graph, ADeepOneThatSavesIsFreedWithoutBackward) {
  const int64_t before = stats().live_bytes;
  {
    Tensor y = leaf({1});
    for (int i = 0; i < 100'000; ++i) y = y * y;
  }
  EXPECT_EQ(stats().live_bytes, before);
}

TEST(Graph, EachNodeRunsOnceHoweverManyPathsReachIt) {
  const Tensor x = leaf({1});
  Tensor y = x;
  for (int i = 0; i < 50; ++i) y = y + y;
  y.backward();
  EXPECT_TRUE(has_values(x.grad(), {0x1p50}));
}

TEST(Graph, ASavedResultIsNoCycle) {
  const int64_t before = stats().live_bytes;
  {
    const Tensor x = leaf({1, 2});
    const Tensor y = softmax(exp(x));
    x.set_grad(grad(y, {x}, y, true)[0]);
  }
  EXPECT_EQ(stats().live_bytes, before);
}

/// A layer of 64 rows, whose output takes `kOutputBytes`.
class Layer : public testing::Test {
 protected:
  static constexpr int64_t kOutputBytes = 64 * 32 * 4;

  /// Output-sized tensors that the graph holds beside the output.
  static int64_t extra_saved(const std::function<Tensor()>& forward) {
    const int64_t before = stats().live_bytes;
    const Tensor y = forward();
    return (stats().live_bytes - before - y.size() * itemsize(y.dtype())) / kOutputBytes;
  }

  Inputs inputs;
  const Tensor x = inputs.normal({64, 8});
  const Tensor w = inputs.weight({32, 8}).set_requires_grad();
  const Tensor bias = inputs.normal({32}).set_requires_grad();
  const Tensor g = inputs.normal({64, 32});
};

TEST_F(Layer, SavesThePreActivationOnlyWhereTheOutputDoesNotSuffice) {
  using enum Activation;
  for (const Activation activation : all<Activation>()) {
    const bool reads_input = activation == Gelu || activation == GeluTanh || activation == Silu;
    EXPECT_EQ(extra_saved([&] { return linear(x, w, bias, activation); }), reads_input)
        << name(activation);
    EXPECT_EQ(extra_saved([&] { return linear(x, w, bias, activation, g); }), activation != None)
        << name(activation);
  }
}

TEST_F(Layer, ANarrowerOutputDoesNotSuffice) {
  const GemmOptions options = {.activation = Activation::Tanh, .out_dtype = DType::BFloat16};
  EXPECT_EQ(extra_saved([&] { return gemm(x, matrix_transpose(w), options); }), 1);
}

TEST_F(Layer, SavesNothingWhenNoGradientIsWanted) {
  const auto guard = no_grad();
  EXPECT_EQ(extra_saved([&] { return linear(x, w, bias, Activation::Gelu); }), 0);
}

TEST_F(Layer, BackwardFreesWhatItSaved) {
  EXPECT_EQ(extra_saved([&] {
              const Tensor y = linear(x, w, bias, Activation::Gelu);
              y.backward(g);
              return y;
            }),
            0);
}

TEST_F(Layer, ComputesOnlyTheGradientsThatAreWanted) {
  const Tensor tracked = leaves({x})[0];
  const auto cost = [&](Activation activation, const Tensors& wanted) {
    const Tensor y = linear(tracked, w, bias, activation);
    return launches([&] { grad(y, wanted, g); });
  };
  EXPECT_EQ(cost(Activation::Gelu, {tracked, w, bias}), 3);
  EXPECT_EQ(cost(Activation::Gelu, {w, bias}), 2);
  EXPECT_EQ(cost(Activation::Gelu, {bias}), 1);
  EXPECT_EQ(cost(Activation::None, {tracked}), 1);
}

TEST_F(Layer, FirstGradientsAreCollectedWithoutACopy) {
  const Tensor y = linear(x, w, bias, Activation::Gelu);
  EXPECT_EQ(launches([&] { y.backward(g); }), 2);
  EXPECT_TRUE(w.grad().is_contiguous());
}

}  // namespace
}  // namespace tenfuse::test
