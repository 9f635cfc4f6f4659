#include "tenfuse/nn/convolution.hpp"

#include <gmock/gmock.h>

#include <cmath>

#include "tenfuse/error.hpp"
#include "tenfuse/nn/activations.hpp"
#include "tenfuse/nn/containers.hpp"
#include "tenfuse/nn/pooling.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/views.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::nn {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::Key;
using testing::Pointwise;

/// 0 to 8, as one image of one channel.
Tensor counting_image() { return reshape(arange(0.0, 9.0), {1, 1, 3, 3}); }

TEST(Convolution, LayersHavePyTorchsKeys) {
  const Sequential model(Conv2d(3, 4, {2, 3}, {.bias = false}), BatchNorm2d(4), MaxPool2d(2));
  EXPECT_THAT(model.state_dict(),
              ElementsAre(Key("0.weight"), Key("1.bias"), Key("1.num_batches_tracked"),
                          Key("1.running_mean"), Key("1.running_var"), Key("1.weight")));
  EXPECT_EQ(model.state_dict().at("0.weight").shape(), Shape({4, 3, 2, 3}));
}

TEST(Convolution, UnequalPaddingAndAFusedActivation) {
  const Conv2d conv(1, 1, 2, {.stride = {2, 1}, .padding = WindowPadding::sides({1, 0}, {0, 1})});
  assign(conv.weight().detach(), 1);
  assign(conv.bias().detach(), -2);
  const Tensor x = counting_image();
  reset_stats();
  conv(x);
  const int64_t alone = stats().launches;
  const Tensor y = Sequential(conv, ReLU(), Flatten())(x);
  EXPECT_EQ(stats().launches, 2 * alone);
  EXPECT_EQ(y.shape(), Shape({1, 6}));
  EXPECT_THAT(y.to_vector(), ElementsAre(0, 1, 0, 18, 22, 11));
}

TEST(Convolution, PoolsPassOnTheirOptions) {
  const Tensor x = counting_image();
  EXPECT_THAT(MaxPool2d(2, {.ceil_mode = true})(x).to_vector(), ElementsAre(4, 5, 7, 8));
  EXPECT_THAT(AvgPool2d(2, {.stride = 1})(x).to_vector(), ElementsAre(2, 3, 5, 6));
  EXPECT_THAT(AdaptiveAvgPool2d({1, 3})(x).to_vector(), ElementsAre(3, 4, 5));
}

TEST(Convolution, ANormAveragesItsBatchesAndFoldsIntoTheConvolution) {
  const BatchNorm1d norm(1, {.eps = 0, .momentum = std::nullopt});
  norm(reshape(asarray({0.f, 2.f}), {2, 1}));
  norm(reshape(asarray({1.f, 5.f}), {1, 1, 2}));
  EXPECT_EQ(norm.running_mean().item(), 2);
  EXPECT_EQ(norm.running_var().item(), 5);
  EXPECT_EQ(norm.state_dict().at("num_batches_tracked").item(), 2);
  EXPECT_THROW(norm(counting_image()), ShapeMismatch);

  const Conv1d conv(1, 1, 2, {.bias = false});
  assign(conv.weight().detach(), 1);
  EXPECT_THROW(fuse_conv_bn_eval(conv, norm), InvalidArgument);
  norm.eval();
  const Tensor x = reshape(asarray({1.f, 1.f, 6.f}), {1, 1, 3});
  for (const Tensor& y : {norm(conv(x)), fuse_conv_bn_eval(conv, norm)(x)})
    EXPECT_THAT(y.to_vector(), Pointwise(DoubleNear(1e-6), std::vector{0.0, std::sqrt(5.0)}));
}

}  // namespace
}  // namespace tenfuse::nn
