#pragma once

#include <optional>

#include "tenfuse/nn/batch_norm.hpp"
#include "tenfuse/nn/module.hpp"
#include "tenfuse/ops/activation.hpp"
#include "tenfuse/ops/random.hpp"
#include "tenfuse/ops/windows.hpp"

namespace tenfuse::nn {

/// PyTorch's arguments of Conv1d and Conv2d, and an activation.
struct ConvOptions {
  PerAxis stride = 1;
  WindowPadding padding = 0;
  PerAxis dilation = 1;
  int64_t groups = 1;
  bool bias = true;
  /// Runs in the GEMM's kernel.
  ActivationFunction activation{};
  DType dtype = DType::Float32;
  Device device{};
};

/// `activation(convolution(x) + bias)` over one or two spatial axes. Parameters start uniform
/// within ±1/sqrt(the weights of one output channel). A narrower `x` works as in Linear.
template <int SpatialAxes>
class TENFUSE_API Conv : public Module {
 public:
  Conv(int64_t in_channels, int64_t out_channels, const PerAxis& kernel_size,
       const ConvOptions& options = {}, const Generator& generator = default_generator());

  Tensor forward(const Tensor& x) const override;
  /// The layer with another activation than its own, and `skip` added before that.
  Tensor forward(const Tensor& x, const ActivationFunction& activation,
                 const Tensor& skip = {}) const;
  std::optional<Tensor> forward_fused(const Tensor& x, Activation activation) const override;

  /// [out_channels, in_channels / groups, kernel_size...].
  const Tensor& weight() const { return weight_; }
  /// [out_channels], or undefined.
  const Tensor& bias() const { return bias_; }

  /// A new layer that computes `norm(conv(x))` as `norm` does in eval mode, for inference. Throws
  /// InvalidArgument if `conv` has an activation, or `norm` is training or has no running
  /// statistics.
  friend Conv fuse_conv_bn_eval(const Conv& conv, const BatchNorm& norm) {
    return Conv(conv, norm);
  }

 private:
  Conv(const Conv& conv, const BatchNorm& norm);

  ConvOptions options_;
  Tensor weight_;
  Tensor bias_;
};

extern template class Conv<1>;
extern template class Conv<2>;
/// `conv1d` as a layer.
using Conv1d = Conv<1>;
/// `conv2d` as a layer.
using Conv2d = Conv<2>;

}  // namespace tenfuse::nn
