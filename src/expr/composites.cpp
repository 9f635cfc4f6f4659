// The elementwise functions that the table's ops compose without loss at the edges.

#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse {
namespace {

Expr truth(const Expr& x) { return x.astype(DType::Bool); }

}  // namespace

Expr tan(const Expr& x) { return sin(x) / cos(x); }
Expr rsqrt(const Expr& x) { return 1 / sqrt(x); }
// A comparison with infinity would round that to 448 for float8_e4m3fn.
Expr isinf(const Expr& x) { return isfinite(x) == isnan(x); }
Expr signbit(const Expr& x) { return copysign(1, x) < 0; }
Expr imag(const Expr& x) { return where(false, x, false); }

Expr logical_and(const Expr& a, const Expr& b) { return truth(a) & truth(b); }
Expr logical_or(const Expr& a, const Expr& b) { return truth(a) | truth(b); }
Expr logical_xor(const Expr& a, const Expr& b) { return truth(a) ^ truth(b); }

Expr softplus(const Expr& x, const Expr& beta, const Expr& threshold) {
  const Expr scaled = beta * x;
  return where(scaled > threshold, x, logaddexp(scaled, 0) / beta);
}

Expr leaky_relu(const Expr& x, const Expr& negative_slope) {
  return where(x > 0, x, negative_slope * x);
}

Expr elu(const Expr& x, const Expr& alpha) {
  // The inner `where` keeps 0 * inf out of the gradient, and the outer one passes NaN on.
  const Expr is_curved = x <= 0;
  return where(is_curved, alpha * expm1(where(is_curved, x, 0)), x);
}

}  // namespace tenfuse
