#pragma once

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// `parameter` rounded to the dtype of `x` if that is a narrower floating one, else as it is. It
/// may be undefined.
inline Tensor narrowed(const Tensor& parameter, const Tensor& x) {
  const bool narrower = parameter.defined() && x.defined() && is_floating(x.dtype()) &&
                        itemsize(x.dtype()) < itemsize(parameter.dtype());
  return narrower ? parameter.astype(x.dtype()) : parameter;
}

}  // namespace tenfuse
