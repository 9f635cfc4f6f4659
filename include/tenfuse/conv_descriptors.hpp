#pragma once

// What the ops layer asks of a backend's convolutions: an implicit GEMM, and a direct kernel for
// groups that are too narrow for one. `descriptors.hpp` says what every descriptor promises.

#include "tenfuse/descriptors.hpp"

namespace tenfuse {

/// No position of a tap, and no count of windows, channels or terms of a patch, is larger. An
/// implicit GEMM counts the windows of all its groups.
inline constexpr int64_t kMaxConvIndex = int64_t{1} << 30;

/// Tap `t` of window `i` lies at `i * stride + t * dilation - before`. Outside the images are
/// zeros.
struct ConvAxis {
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t before = 0;
};

/// A GEMM one of whose operands has no memory: it is a view of the contiguous patches
/// [groups, N, rows, columns, row taps, column taps, channels] of `images`, which is
/// [N, H, W, groups * channels] and has a dense last axis. Each of the operand's matrices is whole
/// patches of one group that follow one another, as its rows. Only H and W may be 0, and no output
/// is reduced.
struct ImplicitGemmDesc {
  GemmDesc gemm;
  /// Whether that operand is `b`, as for the filters' gradient, or else `a`.
  bool patches_are_b = false;
  Shape patches{};
  View images{};
  ConvAxis rows{};
  ConvAxis columns{};
  /// Whether a patch is in the order [channels, row taps, column taps] instead, as row-major
  /// weights are. Only a CPU is asked for that.
  bool has_taps_last = false;
};

/// Runs `program` once per window and output channel. Its accumulator is the sum of the window's
/// taps times the channel's filter, in `compute_type(images.dtype)`.
///
/// `images` is [N, H, W, groups * channels] and `filters` is [groups, outputs, row taps,
/// column taps, channels], of one dtype. Only H and W may be 0. Inputs and outputs are
/// [N, rows, columns, groups * outputs], broadcast by zero strides, and no output is reduced.
struct DirectConvDesc {
  Program program;
  View images{};
  View filters{};
  ConvAxis rows{};
  ConvAxis columns{};
  std::span<const View> inputs{};
  std::span<const Scalar> scalars{};
  std::span<const View> outputs{};
};

/// The gradient of a DirectConvDesc's filters, summed in a fixed order from `grad`, that of its
/// accumulator. The three views share a dtype, and `d_filters` is contiguous.
struct DirectConvWgradDesc {
  View images{};
  View grad{};
  ConvAxis rows{};
  ConvAxis columns{};
  View d_filters{};
};

}  // namespace tenfuse
