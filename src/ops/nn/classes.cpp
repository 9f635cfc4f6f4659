#include "ops/nn/classes.hpp"

#include <limits>

#include "ops/array/axes.hpp"
#include "ops/array/indexing.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/nn/row_shift.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/likelihood_loss.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

/// Returns the axis of the classes.
int64_t check_scores(const char* op, const char* name, const Tensor& x, const Tensor& target,
                     const Tensor& weight) {
  check_defined(op, {x, target});
  check_floating(op, x);
  common_device(op, {x, target, weight});
  if (x.ndim() == 0) fail<ShapeMismatch>(op, name, " is []; it needs an axis of classes");
  const int64_t axis = x.ndim() == 1 ? 0 : 1;
  if (weight.defined()) {
    check_floating(op, weight);
    check_same_shape(op, "weight", weight, {x.shape()[axis]});
  }
  if (autograd::is_tracked(weight))
    fail<InvalidArgument>(op, "weight requires a gradient, and gets none; detach it");
  return axis;
}

/// `x` at `classes`, which has size 1 along `axis`. In half precision one map writes the gradient,
/// where a scatter would fill a wider tensor and convert it.
Tensor scores_at(const char* op, const Tensor& x, int64_t axis, const Tensor& classes) {
  if (x.dtype() == compute_type(x.dtype())) return gather_along(op, x, axis, classes);
  const Shape line = with_size(Shape::filled(x.ndim(), 1), axis, x.shape()[axis]);
  return autograd::record(
      op, gather_along(op, x.detach(), axis, classes), {x}, {classes},
      [op, line](const autograd::Backward& backward) {
        const auto make = [](DType index) {
          const auto [grad, chosen, column] = operands<3>();
          return where(column.astype(index) == chosen.astype(index), grad, 0);
        };
        const bool is_short = line.numel() <= std::numeric_limits<int32_t>::max();
        const Tensor& grad = backward.grad();
        return apply_map(op, cached_formula(make, is_short ? DType::Int32 : DType::Int64),
                         {grad, backward.saved[0], positions(line, grad.device())});
      });
}

}  // namespace

int64_t check_classes(const char* op, const char* name, const Tensor& x, const Tensor& target,
                      const Tensor& weight) {
  const int64_t axis = check_scores(op, name, x, target, weight);
  check_index_dtype(op, "target", target);
  Shape shape = x.shape();
  shape.erase(axis);
  if (target.shape() != shape) {
    fail<ShapeMismatch>(op, name, " is ", x.shape(), ", target is ", target.shape(),
                        "; target must be ", shape, ", with one class in each element");
  }
  return x.shape()[axis];
}

Tensor with_classes_last(const Tensor& x) {
  if (x.ndim() <= 2) return x;
  Shape order = {0};
  for (int64_t axis = 2; axis < x.ndim(); ++axis) order.push_back(axis);
  order.push_back(1);
  return permute_dims(x, order);
}

Targets targets_of(const char* op, const Tensor& target, int64_t ignore_index) {
  const Formula& formula = cached_formula([] {
    const auto [value, ignored] = operands<2>();
    return Results{{where(value == ignored, 0, value)}, {value == ignored}};
  });
  const std::vector<Tensor> results = apply_map(op, formula, {target, ignore_index});
  return {results[0], results[1]};
}

Tensor soft_cross_entropy(const char* op, const Tensor& logits, const Tensor& target,
                          const CrossEntropyOptions& options) {
  const int64_t axis = check_scores(op, "logits", logits, target, options.weight);
  if (target.shape() != logits.shape()) {
    fail<DTypeMismatch>(
        op, "target is ", target.dtype(), ' ', target.shape(),
        "; classes must be int64 or int32, and probabilities have the shape of the logits, ",
        logits.shape());
  }
  if (options.ignore_index >= 0)
    fail<InvalidArgument>(op, "ignore_index is ", options.ignore_index,
                          ", but a target of probabilities names no class");
  const DType dtype = promote_types(logits.dtype(), target.dtype()), wide = compute_type(dtype);
  const Tensor rows = with_classes_last(logits), largest = row_shift(rows);
  const auto powers = [](DType wide) {
    return Result{exp(Expr::operand(0) - Expr::operand(1)), wide, ReduceAxis::Columns};
  };
  const Tensor log_total = log(apply_map(op, cached_formula(powers, wide), {rows, largest})[0]);
  const auto make = [](DType wide, bool smooths, bool weighs, bool trains_target) {
    const auto [logit, largest, log_total, given, weight, own_share, even_share] = operands<7>();
    const Expr chance = smooths ? given * own_share + even_share : given;
    const Expr surprise = log_total - (logit - largest);
    // A class with no chance has no term, even if it is masked out. The target's gradient needs
    // the surprise of every other.
    const Expr is_void = trains_target ? (chance == 0) & isinf(logit) : chance == 0;
    const Expr term = chance * where(is_void, 0, surprise);
    return Result{weighs ? weight * term : term, wide, ReduceAxis::Columns};
  };
  const double smoothing = options.label_smoothing;
  const bool weighs = options.weight.defined();
  const Tensor losses = apply_map(
      op, cached_formula(make, wide, smoothing > 0, weighs, autograd::is_tracked(target)),
      {rows, largest, log_total, with_classes_last(target), weighs ? Operand(options.weight) : 1.0,
       1 - smoothing, smoothing / static_cast<double>(logits.shape()[axis])})[0];
  if (options.reduction == Reduction::None) return squeeze(losses, -1).astype(dtype);
  return (options.reduction == Reduction::Mean ? mean(losses) : sum(losses)).astype(dtype);
}

Tensor nll_loss(const Tensor& x, const Tensor& target, const NllLossOptions& options) {
  constexpr const char* kOp = "nll_loss";
  check_classes(kOp, "x", x, target, options.weight);
  const int64_t axis = x.ndim() == 1 ? 0 : 1;
  const Tensor given = target.ndim() == 1 ? target : reshape(target, {target.size()});
  const bool averages = options.reduction == Reduction::Mean, weighs = options.weight.defined();
  // Class 0 stands in for the ignored ones. What a mean divides by comes first, so that the terms'
  // kernel can finish it.
  const auto prepare = [](bool counts) {
    const auto [value, ignored] = operands<2>();
    Results results = {{where(value == ignored, 0, value)}};
    if (counts) results.push_back({value != ignored, DType::Int64, ReduceAxis::Columns});
    return results;
  };
  const std::vector<Tensor> prepared =
      apply_map(kOp, cached_formula(prepare, averages && !weighs), {given, options.ignore_index});
  const Operand weight = weighs ? Operand(gather_along(kOp, options.weight, 0, prepared[0])) : 1.0;
  Operand divisor = averages && !weighs ? Operand(prepared[1]) : 1.0;
  if (averages && weighs) {
    const auto total = [](DType wide) {
      const auto [value, ignored, weight] = operands<3>();
      return Result{where(value == ignored, 0, weight), wide, ReduceAxis::Columns};
    };
    divisor = apply_map(kOp, cached_formula(total, compute_type(x.dtype())),
                        {given, options.ignore_index, weight})[0];
  }
  const auto make = [](DType dtype, ReduceAxis sum) {
    const auto [score, value, ignored, weight, divisor] = operands<5>();
    return Result{where(value == ignored, 0, -weight * score) / divisor, dtype, sum};
  };
  const bool sums = options.reduction != Reduction::None;
  const Tensor scores =
      scores_at(kOp, x, axis, reshape(prepared[0], with_size(x.shape(), axis, 1)));
  const Tensor loss =
      apply_map(kOp, cached_formula(make, x.dtype(), sums ? ReduceAxis::Columns : ReduceAxis::None),
                {reshape(scores, given.shape()), given, options.ignore_index, weight, divisor})[0];
  // The mean of no terms is NaN.
  if (averages && given.size() == 0) return reshape(loss / 0.0, {});
  return reshape(loss, sums ? Shape{} : target.shape());
}

}  // namespace tenfuse
