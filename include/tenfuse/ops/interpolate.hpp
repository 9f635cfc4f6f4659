#pragma once

#include <cstdint>
#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// Linear, Bilinear and Trilinear take one, two and three spatial axes, and Bicubic two. Nearest
/// reads the element under an output's left edge, and NearestExact the one under its centre.
enum class InterpolateMode : uint8_t {
  Nearest,
  NearestExact,
  Linear,
  Bilinear,
  Trilinear,
  Bicubic
};

/// Give `size` or `scale_factor`: one number, or one for each spatial axis.
struct InterpolateOptions {
  Shape size{};
  /// The sizes that it gives are rounded down.
  std::vector<double> scale_factor{};
  InterpolateMode mode = InterpolateMode::Nearest;
  /// Lines up the centres of the corner elements, and not their outer edges. Not for nearest modes.
  bool align_corners = false;
  /// Spaces the samples by the ratio of the sizes, and not by `scale_factor` itself.
  bool recompute_scale_factor = false;
  /// Widens the filter where an axis shrinks, as Pillow does. Not for nearest modes.
  bool antialias = false;
};

/// `x` of [N, C, ...] with its spatial axes resized, as in PyTorch. The nearest modes take any
/// dtype, and the others a floating one. The result is channels-last in memory if `x` is. Throws
/// InvalidArgument, ShapeMismatch and DTypeMismatch.
TENFUSE_API Tensor interpolate(const Tensor& x, const InterpolateOptions& options);

}  // namespace tenfuse
