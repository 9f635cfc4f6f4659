#pragma once

// Convolutions as PyTorch defines them. `x` and `weight` share a floating dtype, which the result
// has too. The result's shape has the channels first, and its memory has them last: that is the
// layout in which the next layer is fastest, and `contiguous` gives the other. They throw
// InvalidArgument, ShapeMismatch, BroadcastIncompatible, DTypeMismatch and DeviceMismatch.

#include <cstdint>

#include "tenfuse/ops/windows.hpp"
#include "tenfuse/scalar_op.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The windows of a convolution, and its epilogue.
struct ConvolutionOptions {
  PerAxis stride = 1;
  /// With zeros.
  WindowPadding padding = 0;
  PerAxis dilation = 1;
  int64_t groups = 1;
  Activation activation = Activation::None;
  /// Added before the activation, as in a ResNet. It broadcasts to the result.
  Tensor skip{};
  /// Added after the activation, as in `gemm`. It broadcasts to the result.
  Tensor residual{};
};

/// `activation(convolution + bias + skip) + residual`, rounded once. `x` is [N, C, H, W] or
/// [C, H, W], `weight` is [out_channels, C / groups, height, width], and `bias` is [out_channels].
TENFUSE_API Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                          const ConvolutionOptions& options = {});

/// As `conv2d`, for an `x` of [N, C, L] or [C, L] and a `weight` of
/// [out_channels, C / groups, length].
TENFUSE_API Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                          const ConvolutionOptions& options = {});

}  // namespace tenfuse
