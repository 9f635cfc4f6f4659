#include "tenfuse/nn/convolution.hpp"

#include <typeinfo>

#include "core/tensor_lock.hpp"
#include "nn/parameters.hpp"
#include "ops/core/check.hpp"
#include "ops/nn/windows.hpp"
#include "tenfuse/ops/batch_norm.hpp"
#include "tenfuse/ops/convolution.hpp"

namespace tenfuse::nn {
namespace {

template <int SpatialAxes>
constexpr const char* kLayer = SpatialAxes == 1 ? "Conv1d" : "Conv2d";

}  // namespace

template <int SpatialAxes>
Conv<SpatialAxes>::Conv(int64_t in_channels, int64_t out_channels, const PerAxis& kernel_size,
                        const ConvOptions& options, const Generator& generator)
    : options_(options) {
  const int64_t groups = options.groups;
  if (in_channels < 0 || out_channels < 0 || groups < 1 || in_channels % groups != 0 ||
      out_channels % groups != 0) {
    fail<InvalidArgument>(
        kLayer<SpatialAxes>, "the channels are ", in_channels, " and ", out_channels,
        ", and groups is ", groups,
        "; the channels must be 0 or more, and groups a positive divisor of both");
  }
  Shape shape =
      windows::for_each_axis(kLayer<SpatialAxes>, "kernel_size", kernel_size, SpatialAxes, 1);
  shape.insert(0, in_channels / groups);
  const auto draw = [&, fan_in = shape.numel()](const Shape& own) {
    return uniform_parameter(kLayer<SpatialAxes>, own, fan_in, options.dtype, options.device,
                             generator);
  };
  shape.insert(0, out_channels);
  weight_ = register_parameter("weight", draw(shape));
  if (options.bias) bias_ = register_parameter("bias", draw({out_channels}));
}

template <int SpatialAxes>
Conv<SpatialAxes>::Conv(const Conv& conv, const BatchNorm& norm) : options_(conv.options_) {
  if (options_.activation != Activation::None || norm.training()) {
    fail<InvalidArgument>("fuse_conv_bn_eval",
                          "the convolution must have no activation, and the norm be in eval mode");
  }
  const auto [weight, bias] =
      fuse_conv_bn_weights(conv.weight_, conv.bias_, norm.running_mean(), norm.running_var(),
                           norm.eps(), norm.weight(), norm.bias());
  weight_ = register_parameter("weight", weight.detach());
  bias_ = register_parameter("bias", bias.detach());
  eval();
}

template <int SpatialAxes>
Tensor Conv<SpatialAxes>::forward(const Tensor& x) const {
  return forward(x, options_.activation);
}

template <int SpatialAxes>
Tensor Conv<SpatialAxes>::forward(const Tensor& x, const ActivationFunction& activation,
                                  const Tensor& skip) const {
  const UsingTensors in_use;
  check_defined(kLayer<SpatialAxes>, {x});
  return (SpatialAxes == 1 ? conv1d : conv2d)(
      x, narrowed(weight_, x), narrowed(bias_, x),
      {options_.stride, options_.padding, options_.dilation, options_.groups, activation, skip});
}

template <int SpatialAxes>
std::optional<Tensor> Conv<SpatialAxes>::forward_fused(const Tensor& x,
                                                       Activation activation) const {
  if (typeid(*this) != typeid(Conv) || options_.activation != Activation::None) return std::nullopt;
  return forward(x, activation);
}

template class Conv<1>;
template class Conv<2>;

}  // namespace tenfuse::nn
