#include "tenfuse/ops/reduce.hpp"

#include <algorithm>

#include "backend/dispatch.hpp"
#include "core/layout.hpp"
#include "ops/array/axes.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/sum_to.hpp"
#include "tenfuse/binding.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

using autograd::Backward;
using autograd::Gradients;

bool accumulates(ReduceOp op) { return op != ReduceOp::Max && op != ReduceOp::Min; }

/// One kernel for each run of neighbouring reduced axes, innermost first. Nothing is recorded.
Tensor reduce_values(ReduceOp op, const Tensor& input, const Reduced& reduced, bool keepdims,
                     DType dtype) {
  const Shape result = reduced.shape(keepdims);
  const TensorOptions options{.dtype = dtype, .device = input.device()};
  if (input.size() == 0) return full(result, accumulates(op) ? identity(op) : 0, options);
  Tensor x = input.detach();
  if (reduced.count() == 1) return reshape(dtype == x.dtype() ? clone(x) : x.astype(dtype), result);
  const bool to_one = result.numel() == 1;
  if (to_one) x = permute_dims(x, axes_by_stride(x.strides()));
  const auto is_reduced = [&](int64_t axis) {
    return to_one || reduced.axes[axis] || x.shape()[axis] == 1;
  };

  for (int64_t last = x.ndim(); x.size() != result.numel(); --last) {
    int64_t first = last;
    Shape shape = x.shape();
    while (first > 0 && is_reduced(first - 1)) shape[--first] = 1;
    if (shape == x.shape()) continue;
    // A sum or product of several kernels stays wide until the end; no kernel narrows its input.
    const bool is_only = x.size() == input.size() && shape.numel() == result.numel();
    const DType step = accumulates(op) && !is_only ? compute_type(dtype) : dtype;
    const Tensor y = empty(shape, {.dtype = step, .device = x.device()});
    dispatch(ReduceDesc{op, AxisView(x, first, last), AxisView(y, first, last)});
    x = y;
  }
  return reshape(x.astype(dtype), result);
}

/// Shares each result's gradient among the elements that equal it.
Tensor extreme_gradient(const char* op, const Backward& backward, const Reduced& reduced) {
  const Formula& ties = cached_formula([] {
    const auto [x, extreme] = operands<2>();
    return (x == extreme) + (x != x);  // NOLINT(misc-redundant-expression): NaN is the extreme.
  });
  const Formula& share = cached_formula([] {
    const auto [tie, grad, count] = operands<3>();
    return where(tie, grad / count, 0);
  });
  const Shape kept = reduced.shape(true);
  const Tensor tie = apply_map(op, ties, {backward.saved[0], reshape(backward.saved[1], kept)})[0];
  return apply_map(op, share, {tie, reshape(backward.grad(), kept), sum_to(tie, kept)})[0];
}

/// The softmax, times each result's gradient. A line that is all masked gets none. The shares are
/// added up again, since the rounding of a large result would scale them all.
Tensor logsumexp_gradient(const Backward& backward, const Reduced& reduced) {
  const Tensor& x = backward.saved[0];
  const Formula& powers = cached_formula([] {
    const auto [term, total] = operands<2>();
    return exp(term - where(total == identity(ReduceOp::LogSumExp), 0, total));
  });
  const auto share = [](DType dtype) {
    const auto [power, total, grad] = operands<3>();
    return Result{power * (grad / where(total > 0, total, 1)), dtype};
  };
  const Shape kept = reduced.shape(true);
  const Tensor all = apply_map("logsumexp", powers, {x, reshape(backward.saved[1], kept)})[0];
  return apply_map("logsumexp", cached_formula(share, x.dtype()),
                   {all, sum_to(all, kept), reshape(backward.grad(), kept)})[0];
}

/// The product of the other elements. Zeros are kept out of the quotient, and those among the
/// others are counted: one alone stays a factor, so that the second derivative sees it.
Tensor prod_gradient(const Backward& backward, const Reduced& reduced) {
  const Formula& split = cached_formula([] {
    const Expr x = Expr::operand(0);
    return Results{{x == 0}, {where(x == 0, x, 0)}, {where(x == 0, 1, x)}};
  });
  const Formula& others = cached_formula([] {
    const auto [x, grad, zero_count, zero_sum, product] = operands<5>();
    const Expr is_zero = x == 0;
    const Expr count = zero_count - is_zero;
    const Expr zeros = where(count == 1, zero_sum - where(is_zero, x, 0), count == 0);
    return grad * where(count > 1, 0, product / where(is_zero, 1, x) * zeros);
  });
  const DType dtype = backward.saved[0].dtype();
  const Tensor x = backward.saved[0].astype(compute_type(dtype));
  Shape axes;
  for (int64_t axis = 0; axis < x.ndim(); ++axis) {
    if (reduced.axes[axis]) axes.push_back(axis);
  }
  const std::vector<Tensor> parts = apply_map("prod", split, {x});
  return apply_map("prod", others,
                   {x, reduced.spread(backward.grad()), sum(parts[0], axes, true),
                    sum(parts[1], axes, true), reduce(ReduceOp::Prod, parts[2], axes, true)})[0]
      .astype(dtype);
}

}  // namespace

Tensor reduce(ReduceOp op, const Tensor& x, const Axes& axis, bool keepdims) {
  const char* label = name(op).data();
  const Reduced reduced(label, x, axis);
  const DType dtype = is_floating(x.dtype()) ? x.dtype() : DType::Int64;
  if (op == ReduceOp::Prod) {
    return autograd::record(label, reduce_values(op, x, reduced, keepdims, dtype), {x}, {x},
                            [reduced](const Backward& backward) {
                              return Gradients{prod_gradient(backward, reduced)};
                            });
  }
  if (op == ReduceOp::LogSumExp) {
    const Tensor terms = is_floating(x.dtype()) ? x : x.astype(DType::Float32);
    const Tensor y = reduce_values(op, terms, reduced, keepdims, compute_type(terms.dtype()));
    return autograd::record(label, y, {terms}, {terms, y},
                            [reduced](const Backward& backward) {
                              return Gradients{logsumexp_gradient(backward, reduced)};
                            })
        .astype(terms.dtype());
  }
  if (op == ReduceOp::Sum) {
    return autograd::record(
        label, reduce_values(op, x, reduced, keepdims, dtype), {x}, {},
        [reduced](const Backward& backward) { return Gradients{reduced.spread(backward.grad())}; });
  }
  reduced.check_not_empty(label);
  const Tensor y = reduce_values(op, x, reduced, keepdims, x.dtype());
  return autograd::record(label, y, {x}, {x, y}, [label, reduced](const Backward& backward) {
    return Gradients{extreme_gradient(label, backward, reduced)};
  });
}

Tensor sum(const Tensor& x, const Axes& axis, bool keepdims) {
  return reduce(ReduceOp::Sum, x, axis, keepdims);
}
Tensor max(const Tensor& x, const Axes& axis, bool keepdims) {
  return reduce(ReduceOp::Max, x, axis, keepdims);
}
Tensor min(const Tensor& x, const Axes& axis, bool keepdims) {
  return reduce(ReduceOp::Min, x, axis, keepdims);
}

Tensor mean(const Tensor& x, const Axes& axis, bool keepdims) {
  check_floating("mean", x);
  const Reduced reduced("mean", x, axis);
  const auto quotient = [](DType dtype) {
    return Result{Expr::operand(0) / Expr::operand(1), dtype};
  };
  const Tensor total = reduce_values(ReduceOp::Sum, x, reduced, keepdims, compute_type(x.dtype()));
  const Tensor y =
      apply_map("mean", cached_formula(quotient, x.dtype()), {total, reduced.count()})[0];
  return autograd::record("mean", y, {x}, {}, [reduced](const Backward& backward) {
    return Gradients{reduced.spread(backward.grad() / reduced.count())};
  });
}

Tensor argmax(const Tensor& x, std::optional<int64_t> axis, bool keepdims) {
  const Reduced reduced("argmax", x, axis ? Axes(*axis) : Axes::all());
  reduced.check_not_empty("argmax");
  const bool along_one = axis && x.ndim() > 0;
  const int64_t first = along_one ? resolve_axis("argmax", *axis, x.ndim()) : 0;
  const int64_t last = along_one ? first + 1 : x.ndim();
  const Tensor y = empty(reduced.shape(true), {.dtype = DType::Int64, .device = x.device()});
  if (y.size() > 0) dispatch(ArgmaxDesc{AxisView(x, first, last), AxisView(y, first, last)});
  return reshape(y, reduced.shape(keepdims));
}

Tensor sum_to(const Tensor& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  Shape axes;
  for (int64_t axis = -x.ndim(); axis < 0; ++axis) {
    if (x.shape()[axis] != 1 && (axis < -shape.size() || shape[axis] == 1)) axes.push_back(axis);
  }
  return reshape(axes.empty() ? x : sum(x, axes), shape);
}

Tensor binding::unbroadcast(const Tensor& grad, const Shape& shape) { return sum_to(grad, shape); }

}  // namespace tenfuse
