#include "tenfuse/ops/similarity.hpp"

#include <cmath>

#include "ops/array/summing.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

/// The orders that need no `pow`, and the rest.
enum class NormOrder : uint8_t { One, Two, Other };

/// `function(x)`, which is 0 at 0, with a gradient of 0 there in place of an infinite one.
template <class Function>
Expr flat_at_zero(const Expr& x, const Function& function) {
  return where(x == 0, 0, function(where(x == 0, 1, x)));
}

Expr power_of(const Expr& x, const Expr& p, NormOrder order) {
  if (order == NormOrder::Other)
    return flat_at_zero(x, [&](const Expr& other) { return pow(abs(other), p); });
  return order == NormOrder::One ? abs(x) : x * x;
}

/// From the sum of the powers.
Expr norm_at_least(const Expr& eps, const Expr& total, const Expr& p, NormOrder order) {
  const auto root = [&](const Expr& x) {
    return order == NormOrder::Two ? sqrt(x) : pow(x, 1 / p);
  };
  const Expr norm = order == NormOrder::One ? total : flat_at_zero(total, root);
  return where(norm < eps, eps, norm);
}

void check_least_norm(const char* op, double eps) {
  if (!(eps >= 0)) fail<InvalidArgument>(op, "eps is ", eps, "; it must be 0 or more");
}

}  // namespace

Tensor normalize(const Tensor& x, double p, const Axes& axis, double eps) {
  constexpr const char* kOp = "normalize";
  check_floating(kOp, x);
  check_least_norm(kOp, eps);
  if (!(p > 0)) fail<InvalidArgument>(kOp, "p is ", p, "; it must be positive");
  const Reduced reduced(kOp, x, axis);
  const DType wide = compute_type(x.dtype());
  const NormOrder order = p == 1 || std::isinf(p) ? NormOrder::One
                          : p == 2                ? NormOrder::Two
                                                  : NormOrder::Other;
  const auto powers = [](NormOrder order, DType wide, ReduceAxis sum) {
    return Result{power_of(Expr::operand(0), Expr::operand(1), order), wide, sum};
  };
  const Tensor total =
      std::isinf(p) && x.size() > 0
          ? max(abs(x), axis, true)
          : summed(kOp, cached_formula(powers, order, wide, summed_in_map(reduced)), {x, p},
                   reduced)[0];
  // A kernel of its own, or a GPU would take the root again for each element.
  const auto finish = [](NormOrder order, DType wide) {
    const auto [total, p, eps] = operands<3>();
    return Result{norm_at_least(eps, total, p, order), wide};
  };
  const Tensor norm = apply_map(kOp, cached_formula(finish, order, wide), {total, p, eps})[0];
  const auto quotient = [](DType dtype) {
    return Result{Expr::operand(0) / Expr::operand(1), dtype};
  };
  return apply_map(kOp, cached_formula(quotient, x.dtype()), {x, norm})[0];
}

Tensor cosine_similarity(const Tensor& x1, const Tensor& x2, int64_t axis, double eps) {
  constexpr const char* kOp = "cosine_similarity";
  check_floating(kOp, x1);
  check_floating(kOp, x2);
  check_least_norm(kOp, eps);
  const Reduced reduced(kOp, broadcast_to(x1.detach(), broadcast_shape(kOp, {x1, x2})), axis);
  const DType dtype = promote_types(x1.dtype(), x2.dtype());
  const auto products = [](DType wide, ReduceAxis sum) {
    const Expr a = Expr::operand(0).astype(wide), b = Expr::operand(1).astype(wide);
    return Results{{a * b, wide, sum}, {a * a, wide, sum}, {b * b, wide, sum}};
  };
  const std::vector<Tensor> totals =
      summed(kOp, cached_formula(products, compute_type(dtype), summed_in_map(reduced)), {x1, x2},
             reduced);
  const auto finish = [](DType dtype) {
    const auto [dot, first, second, eps] = operands<4>();
    return Result{dot / norm_at_least(eps, first, 2, NormOrder::Two) /
                      norm_at_least(eps, second, 2, NormOrder::Two),
                  dtype};
  };
  return reshape(
      apply_map(kOp, cached_formula(finish, dtype), {totals[0], totals[1], totals[2], eps})[0],
      reduced.shape(false));
}

}  // namespace tenfuse
