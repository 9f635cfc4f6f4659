#include "ops/fused/loss/problem.hpp"

#include <cmath>
#include <limits>

#include "ops/array/indexing.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/probability.hpp"
#include "ops/core/quantized.hpp"
#include "ops/fused/epilogue_state.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::loss {
namespace {

Epilogue traced(const std::function<Expr(const Expr&)>& logit_fn) {
  static const auto& identity = *new Epilogue(1, {Expr::operand(0)});
  if (!logit_fn) return identity;
  Epilogue function(1, {logit_fn(Expr::operand(0))});
  if (function.state().has_reduced_result())
    fail<InvalidArgument>(kOp, "logit_fn sees one logit, and cannot reduce");
  return function;
}

Tensor per_class(const char* name, const Tensor& given, const Tensor& weight) {
  if (!given.defined()) return given;
  check_floating(kOp, given);
  check_same_shape(kOp, name, given, {weight.shape()[0]});
  return given.astype(compute_type(weight.dtype()));
}

}  // namespace

Settings::Settings(const LinearCrossEntropyOptions& options)
    : reduction(options.reduction),
      ignore_index(options.ignore_index),
      smoothing(options.label_smoothing),
      z_loss(options.z_loss),
      chunk_rows(options.chunk_rows),
      logit_fn(traced(options.logit_fn)) {
  check_probability(kOp, "label_smoothing", smoothing);
  if (!std::isfinite(z_loss))
    fail<InvalidArgument>(kOp, "z_loss is ", z_loss, "; it must be finite");
  if (chunk_rows < 0)
    fail<InvalidArgument>(kOp, "chunk_rows is ", chunk_rows,
                          "; it must be positive, or 0 to choose");
}

Problem::Problem(const Settings& settings, const Tensor& x, const Tensor& weight,
                 const Tensor& target, const Tensor& bias, const Tensor& class_weight)
    : settings(settings) {
  check_defined(kOp, {x, weight, target});
  check_floating(kOp, x);
  check_weight_dtype(kOp, "weight", weight, x);
  this->weight = as_weight_for(weight, x);
  check_index_dtype(kOp, "target", target);
  common_device(kOp, {x, weight, target, bias, class_weight});
  if (x.ndim() == 0 || weight.ndim() != 2 || weight.shape()[1] != x.shape()[-1]) {
    fail<ShapeMismatch>(kOp, "x is ", x.shape(), ", weight is ", weight.shape(),
                        "; they must be [..., K] and [classes, K]");
  }
  if (classes() == 0 || classes() > std::numeric_limits<int32_t>::max())
    fail<ShapeMismatch>(kOp, "weight is ", weight.shape(), "; it needs 1 to 2^31 - 1 classes");
  check_same_shape(kOp, "target", target, x.shape().range(0, x.ndim() - 1));
  this->x = reshape(x, {target.size(), x.shape()[-1]});
  this->target = reshape(target, {target.size()});
  this->bias = per_class("bias", bias, this->weight);
  this->class_weight = per_class("class_weight", class_weight, this->weight);
}

std::vector<Operand> Problem::with_logit(const Operand& logit, Operands rest) const {
  const std::vector<Scalar>& numbers = settings.logit_fn.state().numbers;
  std::vector<Operand> all = {logit};
  all.insert(all.end(), numbers.begin(), numbers.end());
  all.insert(all.end(), rest.begin(), rest.end());
  return all;
}

const LogitFormulas& Problem::formulas() const {
  const Program& function =
      program_for(settings.logit_fn.state().formula, with_logit(Tensor(), {}), wide());
  return logit_formulas(function, {dtype(), bias.defined(), smooths()});
}

Operand Problem::total_weight() const {
  return class_weight.defined() ? Operand(sum(class_weight)) : static_cast<double>(classes());
}

Tensor Problem::mean_divisor() const {
  const auto counted = [](DType dtype) {
    const auto [value, ignored, own_weight] = operands<3>();
    return Result{where(value == ignored, 0, own_weight), dtype, ReduceAxis::Columns};
  };
  const Operand weights =
      class_weight.defined()
          ? Operand(gather_along(kOp, class_weight, 0,
                                 where(target == settings.ignore_index, 0, target)))
          : 1.0;
  return apply_map(kOp, cached_formula(counted, wide()),
                   {target, settings.ignore_index, weights})[0];
}

}  // namespace tenfuse::loss
