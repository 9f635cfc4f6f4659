#pragma once

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// Throws DTypeMismatch unless `index` is int64 or int32.
void check_index_dtype(const char* op, const char* name, const Tensor& index);

/// `x` at `index` along `axis`, which is not negative. `index` has the result's shape, and that is
/// the shape of `x` on every other axis. Differentiable.
Tensor gather_along(const char* op, const Tensor& x, int64_t axis, const Tensor& index);

}  // namespace tenfuse
