// Forward reads the logits for each row's largest, again for the softmax's denominator, and with
// smoothing a third time. Backward reads them once, as it writes their gradient.

#include "ops/array/indexing.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/probability.hpp"
#include "ops/nn/classes.hpp"
#include "ops/nn/or_number.hpp"
#include "ops/nn/row_shift.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/loss.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

constexpr const char* kCrossEntropy = "cross_entropy";

/// A column each, with the classes' axis last.
struct RowSums {
  Tensor largest;
  /// Of `exp(logit - largest)`.
  Tensor total;
  /// The target's logit.
  Tensor picked;
  /// Of `weight * (logit - largest)`; undefined without smoothing.
  Tensor spread;
};

Result logit_gradient(DType dtype, bool smooths) {
  const auto [logit, largest, column, target, weight, d_total, d_picked, d_spread, is_ignored] =
      operands<9>();
  // An ignored row's sums have gradients of 0, which its logits must not turn into NaN.
  const Expr slope =
      exp(where(is_ignored, 0, logit - largest)) * d_total + where(column == target, d_picked, 0);
  return {smooths ? slope + weight * d_spread : slope, dtype};
}

autograd::Gradients row_sums_gradient(const autograd::Backward& backward) {
  const auto& [grads, saved, wants] = backward;
  const Tensor& rows = saved[0];
  const Formula& formula = cached_formula([](auto... key) { return logit_gradient(key...); },
                                          rows.dtype(), grads[2].defined());
  return apply_map(kCrossEntropy, formula,
                   {rows, saved[1], positions({rows.shape()[-1]}, rows.device()), saved[2],
                    or_number(saved[3], 1.0), or_number(grads[0], 0.0), or_number(grads[1], 0.0),
                    or_number(grads[2], 0.0), saved[4]});
}

/// The three are one node of the tape, so that their gradients meet in one kernel.
RowSums row_sums(const Tensor& logits, const Targets& targets, const Tensor& weight, bool smooths) {
  const Tensor& classes = targets.classes;
  const Tensor rows = with_classes_last(logits), column = expand_dims(classes, -1);
  const DType wide = compute_type(rows.dtype());
  const int64_t axis = logits.ndim() == 1 ? 0 : 1;
  const Tensor picked =
      gather_along(kCrossEntropy, logits.detach(), axis, expand_dims(classes, axis));
  RowSums sums = {row_shift(rows), {}, reshape(picked, column.shape()).astype(wide), {}};
  const auto add_up = [&](bool of_powers) {
    const auto make = [](DType dtype, bool powers) {
      const auto [logit, largest, factor] = operands<3>();
      return Result{powers ? exp(logit - largest) : factor * (logit - largest), dtype,
                    ReduceAxis::Columns};
    };
    return apply_map(kCrossEntropy, cached_formula(make, wide, of_powers),
                     {rows.detach(), sums.largest, or_number(weight, 1.0)})[0];
  };
  sums.total = add_up(true);
  if (smooths) sums.spread = add_up(false);
  if (autograd::is_tracked(rows)) {
    autograd::record_node(kCrossEntropy, {sums.total, sums.picked, sums.spread}, {rows},
                          {rows, sums.largest, column, weight, expand_dims(targets.is_ignored, -1)},
                          row_sums_gradient);
  }
  return sums;
}

/// The terms or their sum, and for a mean its divisor.
Results terms(DType dtype, Reduction reduction, bool smooths) {
  const auto [largest, total, picked, spread, target, ignored, weight, all_weights, own_share,
              even_share] = operands<10>();
  const Expr log_total = log(where(target == ignored, 1, total));
  Expr term = weight * (log_total - (picked - largest));
  if (smooths) term = own_share * term + even_share * (all_weights * log_total - spread);
  term = where(target == ignored, 0, term);
  switch (reduction) {
    case Reduction::Mean:
      return {{term, compute_type(dtype), ReduceAxis::Columns},
              {where(target == ignored, 0, weight), compute_type(dtype), ReduceAxis::Columns}};
    case Reduction::Sum:
      return {{term, dtype, ReduceAxis::Columns}};
    case Reduction::None:
      break;
  }
  return {{term, dtype}};
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& target,
                     const CrossEntropyOptions& options) {
  check_defined(kCrossEntropy, {logits, target});
  check_probability(kCrossEntropy, "label_smoothing", options.label_smoothing);
  if (is_floating(target.dtype()))
    return soft_cross_entropy(kCrossEntropy, logits, target, options);
  const auto class_count =
      static_cast<double>(check_classes(kCrossEntropy, "logits", logits, target, options.weight));
  const DType dtype = logits.dtype();
  const double smoothing = options.label_smoothing;
  const bool smooths = smoothing > 0, weighs = options.weight.defined();
  const Tensor weight = weighs ? options.weight.astype(compute_type(dtype)) : Tensor();
  const Targets targets = targets_of(kCrossEntropy, target, options.ignore_index);
  const RowSums sums = row_sums(logits, targets, weight, smooths);

  const auto flat = [&](const Tensor& x) { return reshape(x, {target.size()}); };
  const std::vector<Tensor> results = apply_map(
      kCrossEntropy,
      cached_formula([](auto... key) { return terms(key...); }, dtype, options.reduction, smooths),
      {flat(sums.largest), flat(sums.total), flat(sums.picked),
       smooths ? Operand(flat(sums.spread)) : 0.0, flat(target), options.ignore_index,
       weighs ? Operand(gather_along(kCrossEntropy, weight, 0, flat(targets.classes))) : 1.0,
       weighs && smooths ? Operand(sum(weight)) : class_count, 1 - smoothing,
       smoothing / class_count});
  if (options.reduction == Reduction::None) return reshape(results[0], target.shape());
  const bool is_mean = options.reduction == Reduction::Mean;
  return reshape(is_mean ? (results[0] / results[1]).astype(dtype) : results[0], {});
}

Tensor cross_entropy(const Tensor& logits, const Tensor& target, Reduction reduction) {
  return cross_entropy(logits, target, CrossEntropyOptions{.reduction = reduction});
}

}  // namespace tenfuse
