#pragma once

// Convolutions as PyTorch defines them. `x` and `weight` share a floating dtype, which the result
// has too. The result's shape has the channels first, and its memory has them last: that is the
// layout in which the next layer is fastest, and `contiguous` gives the other. They throw
// InvalidArgument, ShapeMismatch, BroadcastIncompatible, DTypeMismatch and DeviceMismatch.

#include <cstdint>

#include "tenfuse/ops/activation.hpp"
#include "tenfuse/ops/windows.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The windows of a convolution, and its epilogue.
struct ConvolutionOptions {
  PerAxis stride = 1;
  /// With zeros.
  WindowPadding padding = 0;
  PerAxis dilation = 1;
  int64_t groups = 1;
  ActivationFunction activation{};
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

/// The windows of the convolution that is transposed, and the epilogue.
struct ConvTransposeOptions {
  PerAxis stride = 1;
  /// Taken off both ends of each axis of the result.
  PerAxis padding = 0;
  /// Added to the end of each axis, since a stride gives inputs of several sizes one output size.
  /// It is less than the stride or the dilation.
  PerAxis output_padding = 0;
  int64_t groups = 1;
  PerAxis dilation = 1;
  /// These three are as in ConvolutionOptions.
  ActivationFunction activation{};
  Tensor skip{};
  Tensor residual{};
};

/// The gradient of `conv2d`'s input, were `x` that of its result, through `conv2d`'s epilogue. `x`
/// is [N, C, H, W] or [C, H, W], and `weight` is [C, out_channels / groups, height, width].
TENFUSE_API Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                                    const ConvTransposeOptions& options = {});

/// As `conv_transpose2d`, for an `x` of [N, C, L] or [C, L] and a `weight` of
/// [C, out_channels / groups, length].
TENFUSE_API Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                                    const ConvTransposeOptions& options = {});

}  // namespace tenfuse
