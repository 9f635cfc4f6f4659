// The functions of tenfuse/ops/statistics.hpp that run along one axis.

#include <algorithm>

#include "backend/dispatch.hpp"
#include "ops/array/axes.hpp"
#include "ops/array/joining.hpp"
#include "ops/core/apply_map.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/statistics.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

using autograd::Backward;
using autograd::Gradients;

Tensor run_scan(const Tensor& x, int64_t axis, bool product) {
  const Tensor y = empty_like(x);
  if (y.size() > 0) dispatch(ScanDesc{AxisView(x, axis), AxisView(y, axis), product});
  return y;
}

/// `x` behind one entry of `value`.
Tensor behind(const char* op, int value, const Tensor& x, int64_t axis) {
  const Tensor entry =
      full(with_size(x.shape(), axis, 1), value, {.dtype = x.dtype(), .device = x.device()});
  return join(op, std::array{entry, x}, axis);
}

Tensor sums_from_the_end(const Tensor& x, int64_t axis) {
  return flip(cumulative_sum(flip(x, axis), axis), axis);
}

/// Each product that an element is part of, divided by it. For the first zero of a line those are
/// the products with a 1 in its place, and after it they are 0.
Tensor product_gradient(const Tensor& grad, const Tensor& x, int64_t axis) {
  const Tensor zeros_so_far = cumulative_sum(x == 0, axis, DType::Int32);
  const Tensor is_first_zero = (x == 0) * (zeros_so_far == 1);
  const Tensor terms = grad * run_scan(where(is_first_zero, 1, x), axis, true);
  const Tensor is_before = zeros_so_far == 0;
  return where(is_before, sums_from_the_end(where(is_before, terms, 0), axis) / x,
               where(is_first_zero, sums_from_the_end(terms, axis), 0));
}

/// The same as a polynomial, whose own derivatives are right at zeros too: the product before each
/// element, times `s[i] = grad[i] + x[i + 1] * s[i + 1]`, which is found by doubling its reach.
Tensor differentiable_product_gradient(const Tensor& grad, const Tensor& x, int64_t axis) {
  constexpr const char* kOp = "cumulative_prod";
  const int64_t size = x.shape()[axis];
  Tensor sums = grad;
  Tensor factors = slice(x, axis, 1, {});
  for (int64_t reach = 1; reach < size; reach *= 2) {
    const Tensor head = slice(sums, axis, 0, -reach) + factors * slice(sums, axis, reach, {});
    sums = join(kOp, std::array{head, slice(sums, axis, -reach, {})}, axis);
    factors = slice(factors, axis, 0, -reach) * slice(factors, axis, reach, {});
  }
  return slice(cumulative_prod(x, axis, {}, true), axis, 0, size) * sums;
}

Tensor scan(const char* op, const Tensor& input, std::optional<int64_t> given_axis,
            std::optional<DType> given_dtype, bool include_initial, bool product) {
  check_defined(op, {input});
  if (input.ndim() == 0) {
    const Tensor y = scan(op, flatten(input), given_axis, given_dtype, include_initial, product);
    return include_initial ? y : reshape(y, {});
  }
  if (!given_axis && input.ndim() != 1)
    fail<InvalidArgument>(op, "the tensor is ", input.shape(), "; only a vector needs no axis");
  const int64_t axis = resolve_axis(op, given_axis.value_or(0), input.ndim());
  const DType dtype =
      given_dtype.value_or(is_floating(input.dtype()) ? input.dtype() : DType::Int64);
  const Tensor x = input.astype(dtype).astype(compute_type(dtype));
  const Tensor y = run_scan(x, axis, product);
  autograd::record(op, y, {x}, {product ? x : Tensor()}, [axis, product](const Backward& backward) {
    if (!product) return Gradients{sums_from_the_end(backward.grad(), axis)};
    const auto gradient = is_grad_enabled() ? differentiable_product_gradient : product_gradient;
    return Gradients{gradient(backward.grad(), backward.saved[0], axis)};
  });
  return (include_initial ? behind(op, product ? 1 : 0, y, axis) : y).astype(dtype);
}

}  // namespace

Tensor cumulative_sum(const Tensor& x, std::optional<int64_t> axis, std::optional<DType> dtype,
                      bool include_initial) {
  return scan("cumulative_sum", x, axis, dtype, include_initial, false);
}

Tensor cumulative_prod(const Tensor& x, std::optional<int64_t> axis, std::optional<DType> dtype,
                       bool include_initial) {
  return scan("cumulative_prod", x, axis, dtype, include_initial, true);
}

Tensor diff(const Tensor& x, int64_t axis, int64_t n, const Tensor& prepend, const Tensor& append) {
  check_defined("diff", {x});
  axis = resolve_axis("diff", axis, x.ndim());
  if (n < 0) fail<InvalidArgument>("diff", "n is ", n, "; it must be 0 or more");
  if (n == 0) return clone(x);
  std::vector<Tensor> pieces = {prepend, x, append};
  std::erase_if(pieces, [](const Tensor& piece) { return !piece.defined(); });
  Tensor y = pieces.size() > 1 ? join("diff", pieces, axis) : x;
  const int64_t size = y.shape()[axis];
  if (n >= size || y.size() == 0) return slice(y, axis, std::min(n, size), {});
  const BinaryOp op = y.dtype() == DType::Bool ? BinaryOp::NotEqual : BinaryOp::Subtract;
  for (int64_t i = 0; i < n; ++i) y = binary(op, slice(y, axis, 1, {}), slice(y, axis, 0, -1));
  return y;
}

}  // namespace tenfuse
