#pragma once

#include <span>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// `concat`, with errors in the name of `op`.
Tensor join(const char* op, std::span<const Tensor> arrays, int64_t axis);

/// A copy of shape [outer, count, inner] in which each run of the axes from `first` on comes
/// `count` times. Differentiable.
Tensor repeat_runs(const Tensor& x, int64_t first, int64_t count);

}  // namespace tenfuse
