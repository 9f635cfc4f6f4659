#pragma once

#include "core/fail.hpp"

namespace tenfuse {

/// Throws InvalidArgument unless `p` is in [0, 1].
inline void check_probability(const char* op, const char* name, double p) {
  if (!(p >= 0 && p <= 1)) fail<InvalidArgument>(op, name, " is ", p, "; it must be in [0, 1]");
}

}  // namespace tenfuse
