#pragma once

#include <cstdint>
#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// What stands beyond the ends of `a b c`.
enum class PadMode : uint8_t {
  Constant,   ///< 0 0 | a b c | 0 0
  Reflect,    ///< c b | a b c | b a
  Replicate,  ///< a a | a b c | c c
  Circular,   ///< b c | a b c | a b
};

/// A copy of `x` with more entries at the ends of its axes. As in PyTorch, `widths` has a pair
/// (before, after) for the last axis, then one for the axis before that, and so on. A negative
/// width crops, before any padding is added; a positive one may exceed its axis. `value` is the
/// constant. Differentiable. Throws InvalidArgument.
TENFUSE_API Tensor pad(const Tensor& x, const std::vector<int64_t>& widths,
                       PadMode mode = PadMode::Constant, Scalar value = 0);

}  // namespace tenfuse
