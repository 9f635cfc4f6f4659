#pragma once

#include "tenfuse/descriptors.hpp"

namespace tenfuse {

/// All of a norm's gradients in one pass over its rows. The three views that it adds have the dtype
/// of `backward.input`, or no storage.
struct NormGradientsDesc {
  NormBackwardDesc backward{};
  /// [rows, extent], added to the result before that is rounded: the gradient that the input
  /// already has, as from a residual connection.
  View addend{};
  /// [extent] and contiguous: the sums over the rows of `grad * u`, and of `grad`.
  View d_weight{};
  View d_bias{};
};

}  // namespace tenfuse
