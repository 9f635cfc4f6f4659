#pragma once

#include <cmath>

#include "core/fail.hpp"
#include "tenfuse/scalar.hpp"

namespace tenfuse {

/// Whether an element of `dtype` keeps the whole part of `number`.
inline bool holds(DType dtype, const Scalar& number) {
  int64_t element = 0;
  number.store(&element, dtype);
  return Scalar::load(&element, dtype).to_double() == std::trunc(number.to_double());
}

/// For a number that is to fill a tensor: a float may round, but an integer must not wrap.
inline void check_in_range(const char* op, const Scalar& number, DType dtype) {
  if (is_integer(dtype) && !holds(dtype, number)) {
    fail<InvalidArgument>(op, number, " does not fit in ", dtype, "; use a dtype that holds it");
  }
}

}  // namespace tenfuse
