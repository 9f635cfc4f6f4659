#pragma once

// What convolution, pooling and batch_norm share: sliding windows, and the place of the channels.

#include <array>
#include <cstdint>

#include "tenfuse/ops/windows.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse::windows {

/// Windows along one axis. Tap `t` of window `i` lies at `i * stride + t * dilation - before`,
/// which is padding if it is outside [0, size).
struct Slide {
  int64_t size = 1;
  int64_t count = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  /// Negative if the first elements are passed over.
  int64_t before = 0;
  int64_t after = 0;

  /// From a window's first tap to its last.
  int64_t span() const { return (taps - 1) * dilation + 1; }
  int64_t position(int64_t window, int64_t tap) const {
    return window * stride + tap * dilation - before;
  }
};

/// A caller's description of windows, not yet checked.
struct SlideArguments {
  PerAxis kernel_size;
  PerAxis stride;
  WindowPadding padding;
  PerAxis dilation;
  bool ceil_mode = false;
};

/// The windows along the rows and the columns of a tensor of `shape`, whose last `axes` are
/// spatial. With one such axis, there is a single row.
std::array<Slide, 2> plan_slides(const char* op, const Shape& shape, int64_t axes,
                                 const SlideArguments& arguments);

/// `axes` numbers, each at least `least` and small enough that no position overflows.
Shape for_each_axis(const char* op, const char* name, const PerAxis& given, int64_t axes,
                    int64_t least);

/// `count` indices from `first` on.
struct Steps {
  int64_t first = 0;
  int64_t count = 0;
  int64_t step = 1;
};

/// Which `i` below `steps.count` have `first + i * step` in [0, size).
Steps inside(const Steps& steps, int64_t size);
/// The view of those entries along `axis`. They must exist.
Tensor along(const Tensor& x, int64_t axis, const Steps& steps);

/// Whether the channels of [N, C, ...] are neighbours in memory.
bool is_channels_last(const Tensor& x);
/// The view [N, ..., C] of [N, C, ...], and the way back.
Tensor channels_last(const Tensor& x);
Tensor channels_first(const Tensor& x);

}  // namespace tenfuse::windows
