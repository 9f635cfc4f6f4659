#pragma once

// The corrected two-pass variance. The first pass gives a rounded mean, the origin. The second sums
// the distances from it as well as their squares, which makes up for that rounding: among large,
// close values it is as large as the spread.

#include "expr/compile.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse {

/// The second pass, over the values (operand 0) and the origin (operand 1).
inline Results distances_and_squares(DType dtype, ReduceAxis sum) {
  const Expr distance = Expr::operand(0) - Expr::operand(1);
  return {{distance, dtype, sum}, {distance * distance, dtype, sum}};
}

/// From the second pass's two sums. It does not depend on the origin, which needs no gradient.
inline Expr squares_about_mean(const Expr& distances, const Expr& squares, const Expr& count) {
  const Expr corrected = squares - where(isfinite(squares), distances * (distances / count), 0);
  return where(corrected < 0, 0, corrected);
}

}  // namespace tenfuse
