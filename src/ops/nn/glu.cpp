#include "tenfuse/ops/glu.hpp"

#include <array>

#include "ops/core/apply_map.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

std::array<Tensor, 2> halves_along(const Tensor& x, int64_t axis) {
  const int64_t half = x.shape()[axis] / 2;
  return {slice(x, axis, 0, half), slice(x, axis, half, {})};
}

/// One kernel writes both halves where they belong; a derived gradient would have to join them.
Tensor glu_gradient(const Tensor& grad, const Tensor& x, int64_t axis) {
  const Formula& formula = cached_formula([] {
    const auto [grad, a, b] = operands<3>();
    const Expr gate = sigmoid(b);
    return Results{{grad * gate}, {grad * gate * (1 - gate) * a}};
  });
  const auto [a, b] = halves_along(x, axis);
  if (is_grad_enabled()) return concat(apply_map("glu", formula, {grad, a, b}), axis);
  const Tensor result = empty_like(x);
  const auto [d_a, d_b] = halves_along(result, axis);
  write_map("glu", formula, {grad, a, b}, {d_a, d_b});
  return result;
}

}  // namespace

Tensor glu(const Tensor& x, int64_t axis) {
  constexpr const char* kOp = "glu";
  check_floating(kOp, x);
  axis = resolve_axis(kOp, axis, x.ndim());
  if (x.shape()[axis] % 2 != 0)
    fail<ShapeMismatch>(kOp, "axis ", axis, " of ", x.shape(), " must have an even size");
  const Formula& formula =
      cached_formula([] { return Expr::operand(0) * sigmoid(Expr::operand(1)); });
  const auto [a, b] = halves_along(x.detach(), axis);
  return autograd::record(
      kOp, apply_map(kOp, formula, {a, b})[0], {x}, {x},
      [axis](const autograd::Backward& backward) {
        return autograd::Gradients{glu_gradient(backward.grad(), backward.saved[0], axis)};
      });
}

}  // namespace tenfuse
