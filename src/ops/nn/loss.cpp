// The losses with a term for each element, which are summed in the kernel that makes them.

#include "tenfuse/ops/loss.hpp"

#include "ops/core/apply_map.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/reduce.hpp"

namespace tenfuse {
namespace {

/// A formula over the input, the target and any weights.
using Term = Expr (*)();

Expr squared_error() {
  const auto [x, target] = operands<2>();
  return (x - target) * (x - target);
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

/// The first two operands are the input and the target.
Tensor combine_terms(const char* op, Term term, Operands operands, Reduction reduction) {
  const Tensor &x = operands[0].tensor(), &target = operands[1].tensor();
  const DType dtype = promote_types(x.dtype(), target.dtype());
  const auto run = [&](DType type, ReduceAxis sum) {
    const auto make = [](Term term, DType type, ReduceAxis sum) {
      return Result{term(), type, sum};
    };
    return apply_map(op, cached_formula(make, term, type, sum), operands)[0];
  };
  if (reduction == Reduction::None || x.ndim() == 0) return run(dtype, ReduceAxis::None);
  const Tensor total = sum(run(compute_type(dtype), ReduceAxis::Columns));
  return (reduction == Reduction::Mean ? total / x.size() : total).astype(dtype);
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
