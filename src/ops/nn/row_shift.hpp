#pragma once

#include "tenfuse/ops/reduce.hpp"

namespace tenfuse {

/// What to subtract from each row of `x` before `exp`: its largest element, as a column. It has no
/// gradient, since a softmax does not depend on it.
inline Tensor row_shift(const Tensor& x) {
  return x.shape()[-1] > 0 ? max(x.detach(), -1, true) : sum(x.detach(), -1, true);
}

}  // namespace tenfuse
