#pragma once

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// Undoes a broadcast: `x` summed over each axis where `shape`, aligned at the end, has a 1 or no
/// axis. Differentiable, and no kernel runs where there is nothing to add.
Tensor sum_to(const Tensor& x, const Shape& shape);

}  // namespace tenfuse
