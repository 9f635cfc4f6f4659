#include "tenfuse/ops/statistics.hpp"

#include <algorithm>

#include "ops/array/axes.hpp"
#include "ops/array/moments.hpp"
#include "ops/core/apply_map.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse {
namespace {

/// How much of the reduction a map can do as it goes.
ReduceAxis sum_in_kernel(const Tensor& x, const Reduced& reduced) {
  if (x.ndim() == 0 || x.size() == 0 || x.shape()[-1] == 1) return ReduceAxis::None;
  if (reduced.axes[x.ndim() - 1]) return ReduceAxis::Columns;
  // A batch of one would qualify, and a larger one would not.
  if (get_batch_invariant()) return ReduceAxis::None;
  return reduced.count() == x.size() / x.shape()[-1] ? ReduceAxis::Rows : ReduceAxis::None;
}

/// In the compute type.
Tensor variance(const char* op, const Tensor& input, const Axes& axis, bool keepdims,
                double correction) {
  check_floating(op, input);
  const Reduced reduced(op, input, axis);
  const Tensor x = input.astype(compute_type(input.dtype()));
  const Formula& second_pass =
      cached_formula([](auto... key) { return distances_and_squares(key...); }, x.dtype(),
                     sum_in_kernel(x, reduced));
  const std::vector<Tensor> terms = apply_map(op, second_pass, {x, mean(x.detach(), axis, true)});
  const Shape shape = reduced.shape(keepdims);
  const auto total = [&](const Tensor& partial) {
    return partial.size() == shape.numel() && x.size() > 0 ? reshape(partial, shape)
                                                           : sum(partial, axis, keepdims);
  };
  const Formula& finish = cached_formula([] {
    const auto [distances, squares, count, freedom] = operands<4>();
    return squares_about_mean(distances, squares, count) / freedom;
  });
  const auto count = static_cast<double>(reduced.count());
  return apply_map(op, finish,
                   {total(terms[0]), total(terms[1]), count, std::max(count - correction, 0.0)})[0];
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
