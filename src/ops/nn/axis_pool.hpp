#pragma once

// Pooling along one axis. Every pool of images is two of these, so a window of h x w costs h + w
// reads, and as the windows at the edges get kernels of their own, nothing is padded.

#include <optional>
#include <vector>

#include "ops/nn/windows.hpp"

namespace tenfuse::windows {

/// Results are contiguous, and all that is floating is differentiable.
struct AxisPool {
  const char* op;
  int64_t axis;
  Slide slide;
  /// Whether `slide.count` windows cover `slide.size` elements, whatever else `slide` says.
  bool is_adaptive = false;
  /// Whether the padding counts in a mean.
  bool counts_padding = false;
  /// In place of a window's count.
  std::optional<int64_t> divisor{};

  struct Maxima {
    Tensor values;
    /// Which of its window's elements each one is: the last NaN, else the first of the largest.
    Tensor choice;
  };

  /// The choice is undefined, unless it is asked for or a gradient needs it.
  Maxima maxima(const Tensor& x, bool with_choice) const;
  /// Each window's mean, as `dtype`. With a `choice`, its chosen element instead.
  Tensor gather(const Tensor& x, DType dtype, const Tensor& choice = {}) const;
  /// The transpose of `gather`.
  Tensor scatter(const Tensor& y, DType dtype, const Tensor& choice) const;
};

}  // namespace tenfuse::windows
