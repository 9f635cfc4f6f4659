#pragma once

// Every sort is stable: equal values, the two zeros among them, keep their order, also when
// descending. NaN is the largest value. Values are differentiable, and indices are int64.

#include <cstdint>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The values in order along `axis`.
TENFUSE_API Tensor sort(const Tensor& x, int64_t axis = -1, bool descending = false);
/// The indices that sort `x` along `axis`.
TENFUSE_API Tensor argsort(const Tensor& x, int64_t axis = -1, bool descending = false);

/// What `topk` found, and where.
struct TopK {
  Tensor values;
  Tensor indices;
};

/// The `k` largest along `axis`, or the smallest, from the most extreme on. Throws InvalidArgument
/// unless `k` is from 0 to the size of the axis.
TENFUSE_API TopK topk(const Tensor& x, int64_t k, int64_t axis = -1, bool largest = true);

}  // namespace tenfuse
