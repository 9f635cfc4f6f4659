#pragma once

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// `x` as an operand, or `absent` if it is undefined.
inline Operand or_number(const Tensor& x, Scalar absent) {
  return x.defined() ? Operand(x) : absent;
}

}  // namespace tenfuse
