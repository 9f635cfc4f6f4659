#pragma once

#include "tenfuse/ops/activation.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The mode of `batch_norm`, and what its kernel does besides.
struct BatchNormOptions {
  /// Whether to use the batch's own statistics, and to move the running ones towards them.
  bool training = false;
  /// The batch's share in the new running statistics.
  double momentum = 0.1;
  double eps = 1e-5;
  ActivationFunction activation{};
  /// Added before the activation, as in a ResNet. It has the shape of `x`.
  Tensor skip{};
};

/// `activation((x - mean) / sqrt(var + eps) * weight + bias + skip)` for each channel of a floating
/// `x` of [N, C, ...], rounded once. The result is channels-last in memory if `x` is.
///
/// The other four tensors are [C], of any floating dtype. `weight` and `bias` may be undefined, and
/// in training so may both running statistics, which are otherwise updated in place, with the
/// unbiased variance. They get no gradient. Throws InvalidArgument (also for training on one value
/// per channel), ShapeMismatch, DTypeMismatch and DeviceMismatch.
TENFUSE_API Tensor batch_norm(const Tensor& x, const Tensor& running_mean,
                              const Tensor& running_var, const Tensor& weight = {},
                              const Tensor& bias = {}, const BatchNormOptions& options = {});

/// What `fuse_conv_bn_weights` gives.
struct ConvWeights {
  Tensor weight;
  Tensor bias;
};

/// The weight and bias of one convolution that equals a convolution followed by `batch_norm` with
/// these running statistics. Either bias, and `norm_weight`, may be undefined. The new weight is
/// channels-last in memory, which a convolution reads with no copy.
TENFUSE_API ConvWeights fuse_conv_bn_weights(const Tensor& weight, const Tensor& bias,
                                             const Tensor& running_mean, const Tensor& running_var,
                                             double eps, const Tensor& norm_weight,
                                             const Tensor& norm_bias);

}  // namespace tenfuse
