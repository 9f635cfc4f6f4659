#include "tenfuse/ops/einsum.hpp"

#include <algorithm>
#include <numeric>

#include "ops/array/axes.hpp"
#include "ops/array/contraction.hpp"
#include "ops/core/check.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

/// `first`, `first + 1`, ...
Shape counting(int64_t first, int64_t count) {
  Shape numbers = Shape::filled(count, 0);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

/// Unlike in an einsum, a summed axis does not broadcast.
void check_summed(const char* op, const Tensor& x1, int64_t axis1, const Tensor& x2,
                  int64_t axis2) {
  if (x1.shape()[axis1] != x2.shape()[axis2]) {
    fail<ShapeMismatch>(op, "x1 is ", x1.shape(), ", x2 is ", x2.shape(), "; axis ", axis2,
                        " of x2 must have size ", x1.shape()[axis1], ", as axis ", axis1,
                        " of x1 has");
  }
}

}  // namespace

Tensor einsum(std::string_view equation, const std::vector<Tensor>& operands) {
  std::vector<int64_t> ranks;
  for (const Tensor& x : operands) {
    check_defined("einsum", {x});
    ranks.push_back(x.ndim());
  }
  return contract("einsum", parse_einsum(equation, ranks), operands);
}

Tensor tensordot(const Tensor& x1, const Tensor& x2, int64_t axes) {
  check_defined("tensordot", {x1, x2});
  if (axes < 0 || axes > std::min(x1.ndim(), x2.ndim())) {
    fail<InvalidArgument>("tensordot", "axes is ", axes, "; for ", x1.shape(), " and ", x2.shape(),
                          " it must be from 0 to ", std::min(x1.ndim(), x2.ndim()));
  }
  return tensordot(x1, x2, counting(-axes, axes), counting(0, axes));
}

Tensor tensordot(const Tensor& x1, const Tensor& x2, const Shape& axes1, const Shape& axes2) {
  constexpr const char* kOp = "tensordot";
  check_defined(kOp, {x1, x2});
  const Shape summed1 = resolve_axes(kOp, axes1, x1.ndim());
  const Shape summed2 = resolve_axes(kOp, axes2, x2.ndim());
  if (summed1.size() != summed2.size())
    fail<InvalidArgument>(kOp, "the axes are ", axes1, " and ", axes2, "; they must be as many");
  EinsumEquation equation = {{counting(0, x1.ndim()), counting(x1.ndim(), x2.ndim())}, {}};
  for (int64_t i = 0; i < summed1.size(); ++i) {
    check_summed(kOp, x1, summed1[i], x2, summed2[i]);
    equation.operands[1][summed2[i]] = summed1[i];
  }
  for (const Shape& labels : equation.operands) {
    for (const int64_t label : labels) {
      if (std::ranges::count(summed1, label) == 0) equation.result.push_back(label);
    }
  }
  return contract(kOp, equation, std::array{x1, x2});
}

Tensor vecdot(const Tensor& x1, const Tensor& x2, int64_t axis) {
  constexpr const char* kOp = "vecdot";
  check_defined(kOp, {x1, x2});
  if (x1.ndim() == 0 && x2.ndim() == 0) return vecdot(reshape(x1, {1}), reshape(x2, {1}), axis);
  const std::array operands = {x1, x2};
  EinsumEquation equation;
  Shape batch;
  for (const Tensor& x : operands) {
    const int64_t summed = resolve_axis(kOp, axis, x.ndim());
    Shape others = x.shape();
    others.erase(summed);
    batch = broadcast_shapes(batch, others, kOp);
    equation.operands.push_back(counting(kLabelCount - others.size(), others.size()));
    equation.operands.back().insert(summed, 0);
  }
  check_summed(kOp, x1, axis, x2, axis);
  equation.result = counting(kLabelCount - batch.size(), batch.size());
  return contract(kOp, equation, operands);
}

}  // namespace tenfuse
