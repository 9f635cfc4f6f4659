#pragma once

// Pooling as PyTorch defines it. `x` is [N, C, H, W] or [C, H, W], with H and W of at least 1. The
// result is channels-last in memory if `x` is. Padding must be less than a window's span. They
// throw InvalidArgument, ShapeMismatch and DTypeMismatch.

#include <cstdint>
#include <optional>

#include "tenfuse/ops/windows.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The windows of `max_pool2d`.
struct MaxPoolOptions {
  /// Defaults to the kernel's size.
  PerAxis stride{};
  WindowPadding padding = 0;
  PerAxis dilation = 1;
  /// Whether a last window may reach past the padding. It never starts in the padding.
  bool ceil_mode = false;
};

/// The largest element of each window, for any dtype but bool and FP8. NaN wins. The gradient goes
/// to a window's last NaN, else to the first of its largest elements.
TENFUSE_API Tensor max_pool2d(const Tensor& x, const PerAxis& kernel_size,
                              const MaxPoolOptions& options = {});

/// What `max_pool2d_with_indices` gives.
struct PooledMaxima {
  Tensor values;
  /// int64: `row * W + column` of the element that gets the gradient.
  Tensor indices;
};

/// `max_pool2d`, and where each maximum was found.
TENFUSE_API PooledMaxima max_pool2d_with_indices(const Tensor& x, const PerAxis& kernel_size,
                                                 const MaxPoolOptions& options = {});

/// The windows of `avg_pool2d`, and their divisors.
struct AvgPoolOptions {
  /// Defaults to the kernel's size.
  PerAxis stride{};
  WindowPadding padding = 0;
  bool ceil_mode = false;
  /// Whether the padding's zeros count in the divisor.
  bool count_include_pad = true;
  /// Divides each window's sum, in place of its count.
  std::optional<int64_t> divisor_override{};
  PerAxis dilation = 1;
};

/// The mean of each window of a floating `x`. Half precision adds up in float32.
TENFUSE_API Tensor avg_pool2d(const Tensor& x, const PerAxis& kernel_size,
                              const AvgPoolOptions& options = {});

/// Means over `output_size` windows that cover each axis: window `i` of `n` is the elements from
/// `floor(i * size / n)` up to `ceil((i + 1) * size / n)`.
TENFUSE_API Tensor adaptive_avg_pool2d(const Tensor& x, const PerAxis& output_size);

}  // namespace tenfuse
