// Forward reads the logits twice: for each row's largest, and for a few sums. The derived backward
// reads them once more as it writes their gradient.

#include "ops/gather.hpp"
#include "ops/pointwise.hpp"
#include "ops/probability.hpp"
#include "ops/row_shift.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/loss.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

constexpr const char* kOp = "cross_entropy";

/// Returns the number of classes.
int64_t check_operands(const Tensor& logits, const Tensor& target,
                       const CrossEntropyOptions& options) {
  check_defined(kOp, {logits, target});
  check_floating(kOp, logits);
  check_index_dtype(kOp, "target", target);
  common_device(kOp, {logits, target, options.weight});
  check_probability(kOp, "label_smoothing", options.label_smoothing);
  if (logits.ndim() == 0) fail<ShapeMismatch>(kOp, "logits is []; it needs an axis of classes");
  const int64_t axis = logits.ndim() == 1 ? 0 : 1;
  Shape shape = logits.shape();
  shape.erase(axis);
  if (target.shape() != shape) {
    fail<ShapeMismatch>(kOp, "logits is ", logits.shape(), ", target is ", target.shape(),
                        "; target must be ", shape, ", with one class in each element");
  }
  if (options.weight.defined()) {
    check_floating(kOp, options.weight);
    check_same_shape(kOp, "weight", options.weight, {logits.shape()[axis]});
  }
  return logits.shape()[axis];
}

Tensor with_classes_last(const Tensor& logits) {
  if (logits.ndim() <= 2) return logits;
  Shape order = {0};
  for (int64_t axis = 2; axis < logits.ndim(); ++axis) order.push_back(axis);
  order.push_back(1);
  return permute_dims(logits, order);
}

/// The weight of each target's class. This is also where a bad class is found.
Tensor target_weights(const Tensor& weights, const Tensor& targets, int64_t ignore_index) {
  const Formula& valid = cached_formula([] {
    const auto [target, ignored] = operands<2>();
    return where(target == ignored, 0, target);
  });
  return gather_along(kOp, weights, 0, apply_map(kOp, valid, {targets, ignore_index})[0]);
}

/// The softmax's denominator, the target's shifted logit, and the weighted sum of them all.
Results row_sums(DType wide, bool smooths) {
  const auto [logit, largest, column, target, weight] = operands<5>();
  const Expr shifted = logit - largest;
  Results results = {{exp(shifted), wide, Sum::OverColumns},
                     {where(column == target, shifted, 0), wide, Sum::OverColumns}};
  if (smooths) results.push_back({weight * shifted, wide, Sum::OverColumns});
  return results;
}

/// The terms or their sum, and for a mean its divisor.
Results terms(DType dtype, Reduction reduction, bool smooths) {
  const auto [total, picked, spread, target, ignored, weight, all_weights, own_share, even_share] =
      operands<9>();
  Expr term = weight * (log(total) - picked);
  if (smooths) term = own_share * term + even_share * (all_weights * log(total) - spread);
  term = where(target == ignored, 0, term);
  switch (reduction) {
    case Reduction::Mean:
      return {{term, compute_type(dtype), Sum::OverColumns},
              {where(target == ignored, 0, weight), compute_type(dtype), Sum::OverColumns}};
    case Reduction::Sum:
      return {{term, dtype, Sum::OverColumns}};
    case Reduction::None:
      break;
  }
  return {{term, dtype}};
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& target,
                     const CrossEntropyOptions& options) {
  const int64_t classes = check_operands(logits, target, options);
  const DType dtype = logits.dtype(), wide = compute_type(dtype);
  const double smoothing = options.label_smoothing;
  const bool smooths = smoothing > 0;
  const Tensor weights =
      options.weight.defined()
          ? options.weight.astype(wide)
          : broadcast_to(ones({}, {.dtype = wide, .device = logits.device()}), {classes});
  const Tensor targets = reshape(target, {target.size()});
  const Tensor own_weights = target_weights(weights, targets, options.ignore_index);

  const Tensor rows = with_classes_last(logits);
  std::vector<Tensor> sums =
      apply_map(kOp, cached_formula([](auto... key) { return row_sums(key...); }, wide, smooths),
                {rows, row_shift(rows), positions({classes}, logits.device()),
                 expand_dims(target, -1), weights});
  for (Tensor& column : sums) column = reshape(column, targets.shape());
  const std::vector<Tensor> results = apply_map(
      kOp,
      cached_formula([](auto... key) { return terms(key...); }, dtype, options.reduction, smooths),
      {sums[0], sums[1], sums.back(), targets, options.ignore_index, own_weights,
       smooths ? Operand(sum(weights)) : Operand(0), 1 - smoothing,
       smoothing / static_cast<double>(classes)});
  if (options.reduction == Reduction::None) return reshape(results[0], target.shape());
  const bool is_mean = options.reduction == Reduction::Mean;
  return reshape(is_mean ? (results[0] / results[1]).astype(dtype) : results[0], {});
}

Tensor cross_entropy(const Tensor& logits, const Tensor& target, Reduction reduction) {
  return cross_entropy(logits, target, CrossEntropyOptions{.reduction = reduction});
}

}  // namespace tenfuse
