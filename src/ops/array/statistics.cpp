#include "tenfuse/ops/statistics.hpp"

#include <algorithm>

#include "ops/array/axes.hpp"
#include "ops/core/apply_map.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

/// In the compute type. The mean is taken first, since the squares' own mean would cancel.
Tensor variance(const char* op, const Tensor& input, const Axes& axis, bool keepdims,
                double correction) {
  check_floating(op, input);
  const Reduced reduced(op, input, axis);
  const Tensor x = input.astype(compute_type(input.dtype()));
  const auto squares = [](ReduceAxis sum) {
    const auto [x, mean] = operands<2>();
    return Result{.value = (x - mean) * (x - mean), .axis = sum};
  };
  // The kernel itself can add up along the last axis.
  const bool has_last = x.ndim() > 0 && reduced.axes[x.ndim() - 1] && x.shape()[-1] > 1;
  const Formula& formula =
      cached_formula(squares, has_last ? ReduceAxis::Columns : ReduceAxis::None);
  const Tensor terms = apply_map(op, formula, {x, mean(x, axis, true)})[0];
  const Shape shape = reduced.shape(keepdims);
  const Tensor total = terms.size() == shape.numel() && x.size() > 0 ? reshape(terms, shape)
                                                                     : sum(terms, axis, keepdims);
  return total / std::max(static_cast<double>(reduced.count()) - correction, 0.0);
}

Tensor is_nonzero(const Tensor& x) { return x.astype(DType::Bool); }

/// `Max` or `Min` of the truth values.
Tensor reduce_truth(const char* label, ReduceOp op, const Tensor& x, const Axes& axis,
                    bool keepdims) {
  const Reduced reduced(label, x, axis);
  if (reduced.count() == 0)
    return full(reduced.shape(keepdims), op == ReduceOp::Min, {.device = x.device()});
  return reduce(op, is_nonzero(x), axis, keepdims);
}

Tensor reduce_as(ReduceOp op, const Tensor& x, const Axes& axis, bool keepdims,
                 std::optional<DType> dtype) {
  if (!dtype) return reduce(op, x, axis, keepdims);
  check_defined(name(op).data(), {x});
  return reduce(op, x.astype(*dtype), axis, keepdims).astype(*dtype);
}

}  // namespace

Tensor sum(const Tensor& x, const Axes& axis, bool keepdims, std::optional<DType> dtype) {
  return reduce_as(ReduceOp::Sum, x, axis, keepdims, dtype);
}

Tensor prod(const Tensor& x, const Axes& axis, bool keepdims, std::optional<DType> dtype) {
  return reduce_as(ReduceOp::Prod, x, axis, keepdims, dtype);
}

Tensor var(const Tensor& x, const Axes& axis, bool keepdims, double correction) {
  return variance("var", x, axis, keepdims, correction).astype(x.dtype());
}

Tensor std(const Tensor& x, const Axes& axis, bool keepdims, double correction) {
  const auto root = [](DType dtype) {
    const Expr variance = Expr::operand(0);
    return Result{where(variance == 0, 0, sqrt(where(variance == 0, 1, variance))), dtype};
  };
  const Tensor squared = variance("std", x, axis, keepdims, correction);
  return apply_map("std", cached_formula(root, x.dtype()), {squared})[0];
}

Tensor all(const Tensor& x, const Axes& axis, bool keepdims) {
  return reduce_truth("all", ReduceOp::Min, x, axis, keepdims);
}

Tensor any(const Tensor& x, const Axes& axis, bool keepdims) {
  return reduce_truth("any", ReduceOp::Max, x, axis, keepdims);
}

Tensor count_nonzero(const Tensor& x, const Axes& axis, bool keepdims) {
  const Reduced checked("count_nonzero", x, axis);
  return sum(is_nonzero(x), axis, keepdims);
}

}  // namespace tenfuse
