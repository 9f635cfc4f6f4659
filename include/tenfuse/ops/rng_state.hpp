#pragma once

#include "tenfuse/ops/random.hpp"

namespace tenfuse {

/// Where a stream stands, ready for `save`: int64 [2], the seed and the counters taken. A third
/// number counts the children, if the process has forked since the default generator was seeded.
TENFUSE_API Tensor get_rng_state(const Generator& generator = default_generator());
/// Makes the stream go on from there. Throws DTypeMismatch and ShapeMismatch.
TENFUSE_API void set_rng_state(const Tensor& state,
                               const Generator& generator = default_generator());

}  // namespace tenfuse
