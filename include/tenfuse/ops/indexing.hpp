#pragma once

// `index` is an int64 or int32 tensor of one axis. An entry outside [0, size) throws
// IndexOutOfRange: on a GPU, at the next read of a result at the latest.

#include <cstdint>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The entries `index` of `x` along `axis`.
TENFUSE_API Tensor index_select(const Tensor& x, int64_t axis, const Tensor& index);
/// A copy of `x` with entry `j` of `source` added to entry `index[j]` along `axis`, in order.
TENFUSE_API Tensor index_add(const Tensor& x, int64_t axis, const Tensor& index,
                             const Tensor& source);

}  // namespace tenfuse
