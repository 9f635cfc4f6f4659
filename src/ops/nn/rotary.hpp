#pragma once

#include "expr/compile.hpp"
#include "tenfuse/ops/rotary.hpp"

namespace tenfuse {

/// Validates, and gives how many features of `x` turn. Errors call it `name`.
int64_t turning_features(const char* op, const char* name, const Tensor& x, const Tensor& cos,
                         const Tensor& sin, const RotaryOptions& options);

/// From a pair's members, its cosine and its sine to the turned members. With `is_wide`, the second
/// member's own cosine and sine follow.
const Formula& turning(DType dtype, bool back = false, bool is_wide = false);

}  // namespace tenfuse
