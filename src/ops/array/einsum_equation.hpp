#pragma once

// The text of an einsum. Nothing here knows of tensors.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tenfuse/shape.hpp"

namespace tenfuse {

/// Labels are below this: the letters in ASCII order, and then an ellipsis's axes, whose last is
/// the highest.
inline constexpr int64_t kLabelCount = 52 + kMaxRank;

/// A label for each axis.
struct EinsumEquation {
  std::vector<Shape> operands;
  /// Each of these is in some operand, and none comes twice.
  Shape result;
};

/// For operands of these `ranks`, each from 0 to `kMaxRank`. Throws InvalidArgument for any text
/// that is not an equation of theirs.
EinsumEquation parse_einsum(std::string_view text, std::span<const int64_t> ranks);

/// "'i'", or "an axis of the ellipsis".
std::string describe_label(int64_t label);

}  // namespace tenfuse
