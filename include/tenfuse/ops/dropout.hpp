#pragma once

#include "tenfuse/ops/random.hpp"

namespace tenfuse {

/// Zeroes each element with probability `p`, and divides the others by `1 - p`. Unless `training`,
/// it is `x` itself. The elements dropped are those where `rand` would have drawn less than `p`, on
/// every device; backward draws them again, so no mask is kept. Throws InvalidArgument for a `p`
/// outside [0, 1].
TENFUSE_API Tensor dropout(const Tensor& x, double p = 0.5, bool training = true,
                           const Generator& generator = default_generator());

}  // namespace tenfuse
