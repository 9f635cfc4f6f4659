#include "ops/array/axes.hpp"

#include <algorithm>

#include "ops/core/check.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {

Shape resolve_axes(const char* op, const Axes& axis, int64_t rank) {
  Shape axes;
  if (!axis.list()) {
    while (axes.size() < rank) axes.push_back(axes.size());
    return axes;
  }
  for (const int64_t each : *axis.list()) {
    const int64_t resolved = resolve_axis(op, each, rank);
    if (std::ranges::count(axes, resolved) > 0)
      fail<InvalidArgument>(op, "axis ", each, " is repeated in ", *axis.list());
    axes.push_back(resolved);
  }
  return axes;
}

Reduced::Reduced(const char* op, const Tensor& x, const Axes& axis) {
  check_defined(op, {x});
  whole = x.shape();
  // As in PyTorch, a tensor with no axes takes 0 and -1.
  for (const int64_t each : resolve_axes(op, axis, std::max<int64_t>(x.ndim(), 1))) axes.set(each);
}

Shape Reduced::shape(bool keepdims) const {
  Shape result;
  for (int64_t axis = 0; axis < whole.size(); ++axis) {
    if (!axes[axis] || keepdims) result.push_back(axes[axis] ? 1 : whole[axis]);
  }
  return result;
}

int64_t Reduced::count() const {
  int64_t product = 1;
  for (int64_t axis = 0; axis < whole.size(); ++axis) product *= axes[axis] ? whole[axis] : 1;
  return product;
}

Tensor Reduced::spread(const Tensor& grad) const {
  return broadcast_to(reshape(grad, shape(true)), whole);
}

void Reduced::check_not_empty(const char* op) const {
  if (count() == 0)
    fail<InvalidArgument>(op, "the tensor is ", whole, ", and an empty axis has no ", op);
}

}  // namespace tenfuse
