// The losses with a term for each element, which are summed in the kernel that makes them.

#include "tenfuse/ops/loss.hpp"

#include <limits>
#include <optional>

#include "ops/core/apply_map.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/likelihood_loss.hpp"
#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/ops/regression_loss.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

/// A formula over the input, the target and any weights.
using Term = Expr (*)();

Expr squared_error() {
  const auto [x, target] = operands<2>();
  return (x - target) * (x - target);
}

Expr absolute_error() { return abs(Expr::operand(0) - Expr::operand(1)); }

/// A parabola up to the bend, and its tangent beyond.
Expr bent_error() {
  const auto [x, target, bend] = operands<3>();
  const Expr size = abs(x - target), limited = minimum(size, bend);
  return limited * (size - 0.5 * limited);
}

/// Times a weight, or the scale that gives it slopes of at most 1.
Expr scaled_bent_error() { return bent_error() * Expr::operand(3); }

Expr weighted_absolute_error() { return absolute_error() * Expr::operand(2); }

Expr divergence() {
  const auto [x, target] = operands<2>();
  return target * where(target == 0, 0, log(where(target == 0, 1, target)) - x);
}

Expr divergence_of_logarithms() {
  const auto [x, target] = operands<2>();
  return exp(target) * where(target == -std::numeric_limits<double>::infinity(), 0, target - x);
}

// One comparison decides every branch, which keeps the derivatives right at 0; `abs` and `relu`
// would not.
Expr binary_entropy() {
  const auto [x, given, weight, pos_weight] = operands<4>();
  const Expr target = given * 1.0, positive = x > 0;
  const Expr tail = log1p(exp(where(positive, -x, x)));
  return weight * (pos_weight * target * (tail + where(positive, 0, -x)) +
                   (1 - target) * (tail + where(positive, x, 0)));
}

/// The first two operands are the input and the target. A mean divides by `count`, if given.
Tensor combine_terms(const char* op, Term term, Operands operands, Reduction reduction,
                     const std::optional<Operand>& count = {}) {
  const Tensor &x = operands[0].tensor(), &target = operands[1].tensor();
  const DType dtype = promote_types(x.dtype(), target.dtype());
  const auto run = [&](DType type, ReduceAxis sum) {
    const auto make = [](Term term, DType type, ReduceAxis sum) {
      return Result{term(), type, sum};
    };
    return apply_map(op, cached_formula(make, term, type, sum), operands)[0];
  };
  if (reduction == Reduction::None || (x.ndim() == 0 && !count))
    return run(dtype, ReduceAxis::None);
  const Tensor total =
      sum(run(compute_type(dtype), x.ndim() == 0 ? ReduceAxis::None : ReduceAxis::Columns));
  if (reduction == Reduction::Sum) return total.astype(dtype);
  return binary(BinaryOp::Divide, total, count.value_or(x.size())).astype(dtype);
}

/// The slope is the clipped error, which takes far fewer steps than the derived one.
Tensor bent_loss(const char* op, const Tensor& x, const Tensor& target, Reduction reduction,
                 double bend, double scale) {
  const Tensor loss = combine_terms(op, scale == 1 ? bent_error : scaled_bent_error,
                                    {x.detach(), target.detach(), bend, scale}, reduction);
  const double share = reduction == Reduction::Mean ? scale / static_cast<double>(x.size()) : scale;
  return autograd::record(
      op, loss, {x, target}, {x, target}, [op, bend, share](const autograd::Backward& backward) {
        const auto make = [](DType dtype) {
          const auto [x, target, bend, grad, share] = operands<5>();
          return Result{maximum(minimum(x - target, bend), -bend) * (grad * share), dtype};
        };
        autograd::Gradients gradients(2);
        for (const int i : {0, 1}) {
          if (!backward.wants[i]) continue;
          gradients[i] = apply_map(op, cached_formula(make, backward.saved[i].dtype()),
                                   {backward.saved[0], backward.saved[1], bend, backward.grad(),
                                    i == 0 ? share : -share})[0];
        }
        return gradients;
      });
}

void check_pair(const char* op, const Tensor& x, const Tensor& target) {
  check_defined(op, {x, target});
  check_floating(op, x);
  check_same_shape(op, "target", target, x.shape());
}

}  // namespace

Tensor mse_loss(const Tensor& x, const Tensor& target, Reduction reduction) {
  check_pair("mse_loss", x, target);
  return combine_terms("mse_loss", squared_error, {x, target}, reduction);
}

Tensor l1_loss(const Tensor& x, const Tensor& target, Reduction reduction, const Tensor& weight) {
  constexpr const char* kOp = "l1_loss";
  check_pair(kOp, x, target);
  if (!weight.defined()) return combine_terms(kOp, absolute_error, {x, target}, reduction);
  check_same_shape(kOp, "weight", weight, x.shape());
  if (reduction != Reduction::Mean)
    return combine_terms(kOp, weighted_absolute_error, {x, target, weight}, reduction);
  return combine_terms(kOp, weighted_absolute_error, {x, target, weight}, reduction,
                       sum(weight.astype(compute_type(weight.dtype()))));
}

Tensor huber_loss(const Tensor& x, const Tensor& target, Reduction reduction, double delta,
                  const Tensor& weight) {
  constexpr const char* kOp = "huber_loss";
  check_pair(kOp, x, target);
  if (!(delta > 0)) fail<InvalidArgument>(kOp, "delta is ", delta, "; it must be positive");
  if (!weight.defined()) return bent_loss(kOp, x, target, reduction, delta, 1);
  check_same_shape(kOp, "weight", weight, x.shape());
  return combine_terms(kOp, scaled_bent_error, {x, target, delta, weight}, reduction);
}

Tensor smooth_l1_loss(const Tensor& x, const Tensor& target, Reduction reduction, double beta) {
  constexpr const char* kOp = "smooth_l1_loss";
  check_pair(kOp, x, target);
  if (!(beta >= 0)) fail<InvalidArgument>(kOp, "beta is ", beta, "; it must be 0 or more");
  // Below this, float32 does not hold `1 / beta`, and the two losses differ by less than that.
  if (beta < std::numeric_limits<float>::min())
    return combine_terms(kOp, absolute_error, {x, target}, reduction);
  return bent_loss(kOp, x, target, reduction, beta, 1 / beta);
}

Tensor kl_div(const Tensor& x, const Tensor& target, const KlDivOptions& options) {
  constexpr const char* kOp = "kl_div";
  check_floating(kOp, x);
  check_floating(kOp, target);
  const Shape shape = broadcast_shape(kOp, {x, target});
  const int64_t batch = x.ndim() > 0 ? x.shape()[0] : 1;
  return combine_terms(kOp, options.log_target ? divergence_of_logarithms : divergence,
                       {x.shape() == shape ? x : broadcast_to(x, shape), target}, options.reduction,
                       options.batch_mean ? batch : shape.numel());
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        const BinaryCrossEntropyOptions& options) {
  constexpr const char* kOp = "binary_cross_entropy_with_logits";
  check_pair(kOp, logits, target);
  const auto factor = [&](const char* name, const Tensor& weight) {
    if (!weight.defined()) return Operand(1.0);
    check_broadcasts(kOp, name, weight, logits.shape());
    return Operand(weight);
  };
  return combine_terms(
      kOp, binary_entropy,
      {logits, target, factor("weight", options.weight), factor("pos_weight", options.pos_weight)},
      options.reduction);
}

}  // namespace tenfuse
