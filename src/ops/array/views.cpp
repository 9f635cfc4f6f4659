#include "tenfuse/ops/views.hpp"

#include <algorithm>
#include <numeric>

#include "autograd/tape.hpp"
#include "core/layout.hpp"
#include "ops/array/axes.hpp"
#include "ops/array/part.hpp"
#include "ops/core/check.hpp"
#include "ops/core/sum_to.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/manipulation.hpp"

namespace tenfuse {
namespace {

using autograd::Backward;
using autograd::Gradients;
using autograd::record;

Tensor view_of(const Tensor& x, const Shape& shape, const Strides& strides, int64_t skipped = 0) {
  Tensor view(x.storage(), x.dtype(), shape, strides,
              x.byte_offset() + skipped * itemsize(x.dtype()));
  view.state().base = x.state().base.expired() ? x.state().weak_from_this() : x.state().base;
  return view;
}

Shape infer_size(const Tensor& x, const Shape& shape) {
  Shape resolved = shape;
  int64_t* unknown = std::ranges::find(resolved, -1);
  if (std::ranges::count(shape, -1) > 1) {
    fail<InvalidArgument>("reshape", shape, " has more than one size of -1");
  }
  bool fits = true;
  if (unknown != resolved.end()) {
    *unknown = 1;
    const int64_t rest = resolved.numel();
    fits = rest != 0;
    if (fits) *unknown = x.size() / rest;
  }
  if (!fits || resolved.numel() != x.size()) {
    fail<ShapeMismatch>("reshape", "the tensor is ", x.shape(), ", which has ", x.size(),
                        " elements; ", shape, fits ? " does not hold as many" : " leaves -1 open");
  }
  return resolved;
}

/// `count` entries along `axis`, from `first` on.
struct Range {
  int64_t axis;
  int64_t first;
  int64_t count;
  int64_t step;
};

Tensor take_range(const Tensor& x, Range range) {
  return view_part("slice", x, [range](const Tensor& whole) {
    Shape shape = whole.shape();
    Strides strides = whole.strides();
    shape[range.axis] = range.count;
    const int64_t skipped = range.count > 0 ? range.first * strides[range.axis] : 0;
    if (range.count > 1) strides[range.axis] *= range.step;
    return view_of(whole, shape, strides, skipped);
  });
}

Tensor diagonal_of(const Tensor& x, int64_t offset, int64_t axis1, int64_t axis2) {
  Shape shape = x.shape();
  Strides strides = x.strides();
  const int64_t first_row = -std::clamp<int64_t>(offset, -shape[axis1], 0);
  const int64_t first_column = std::clamp<int64_t>(offset, 0, shape[axis2]);
  const int64_t length = std::min(shape[axis1] - first_row, shape[axis2] - first_column);
  const int64_t skipped =
      length > 0 ? first_row * strides[axis1] + first_column * strides[axis2] : 0;
  const int64_t stride = length > 1 ? strides[axis1] + strides[axis2] : 1;
  for (const int64_t axis : {std::max(axis1, axis2), std::min(axis1, axis2)}) {
    shape.erase(axis);
    strides.erase(axis);
  }
  shape.push_back(length);
  strides.push_back(stride);
  return view_of(x, shape, strides, skipped);
}

}  // namespace

Tensor reshape(const Tensor& x, const Shape& shape) {
  const Shape target = infer_size(x, shape);
  const std::optional<Strides> strides = reshaped_strides(x.shape(), x.strides(), target);
  if (!strides) return reshape(clone(x), target);
  return record("reshape", view_of(x, target, *strides), {x}, {},
                [old = x.shape()](const Backward& backward) {
                  return Gradients{reshape(backward.grad(), old)};
                });
}

Tensor permute_dims(const Tensor& x, const Shape& axes) {
  Shape shape;
  Strides strides;
  Shape inverse = Shape::filled(x.ndim(), -1);
  for (int64_t i = 0; i < axes.size(); ++i) {
    const int64_t axis = resolve_axis("permute_dims", axes[i], x.ndim());
    shape.push_back(x.shape()[axis]);
    strides.push_back(x.strides()[axis]);
    inverse[axis] = i;
  }
  if (axes.size() != x.ndim() || std::ranges::count(inverse, -1) > 0) {
    fail<InvalidArgument>("permute_dims", axes, " must name each of the ", x.ndim(), " axes once");
  }
  return record("permute_dims", view_of(x, shape, strides), {x}, {},
                [inverse](const Backward& backward) {
                  return Gradients{permute_dims(backward.grad(), inverse)};
                });
}

Tensor transpose(const Tensor& x, int64_t axis0, int64_t axis1) {
  if (x.ndim() == 0) return reshape(transpose(flatten(x), axis0, axis1), {});
  Shape axes = x.shape();
  std::iota(axes.begin(), axes.end(), 0);
  std::swap(axes[resolve_axis("transpose", axis0, x.ndim())],
            axes[resolve_axis("transpose", axis1, x.ndim())]);
  return permute_dims(x, axes);
}

Tensor matrix_transpose(const Tensor& x) {
  if (x.ndim() < 2) {
    fail<InvalidArgument>("matrix_transpose", "the tensor is ", x.shape(),
                          "; it needs at least two axes");
  }
  return transpose(x, -2, -1);
}

Tensor slice(const Tensor& x, int64_t axis, std::optional<int64_t> start,
             std::optional<int64_t> stop, int64_t step) {
  axis = resolve_axis("slice", axis, x.ndim());
  if (step == 0) fail<InvalidArgument>("slice", "the step must not be 0");
  const int64_t size = x.shape()[axis];
  // Going backwards, -1 stands for "before the first".
  const int64_t lowest = step > 0 ? 0 : -1;
  const auto bound = [&](std::optional<int64_t> index, int64_t absent) {
    return index ? std::clamp(*index < 0 ? *index + size : *index, lowest, lowest + size) : absent;
  };
  const int64_t first = bound(start, step > 0 ? 0 : size - 1);
  const int64_t last = bound(stop, step > 0 ? size : -1);
  const bool any = step > 0 ? first < last : first > last;
  return take_range(x,
                    {axis, first, any ? (last - first - (step > 0 ? 1 : -1)) / step + 1 : 0, step});
}

Tensor select(const Tensor& x, int64_t axis, int64_t index) {
  axis = resolve_axis("select", axis, x.ndim());
  const int64_t size = x.shape()[axis];
  if (index < -size || index >= size) {
    fail<IndexOutOfRange>("select", "index ", index, " is out of range for axis ", axis,
                          " of size ", size);
  }
  return squeeze(take_range(x, {axis, index < 0 ? index + size : index, 1, 1}), axis);
}

Tensor broadcast_to(const Tensor& x, const Shape& shape) {
  shape.numel();
  check_broadcasts("broadcast_to", "the tensor", x, shape);
  return record("broadcast_to", view_of(x, shape, broadcast_strides(x.shape(), x.strides(), shape)),
                {x}, {}, [old = x.shape()](const Backward& backward) {
                  return Gradients{sum_to(backward.grad(), old)};
                });
}

Tensor expand_dims(const Tensor& x, int64_t axis) {
  Shape shape = x.shape();
  shape.insert(resolve_axis("expand_dims", axis, x.ndim() + 1), 1);
  return reshape(x, shape);
}

Tensor squeeze(const Tensor& x, int64_t axis) { return squeeze(x, Axes(axis)); }

Tensor squeeze(const Tensor& x, const Axes& axis) {
  // Here and below, as in PyTorch, a tensor with no axes takes 0 and -1.
  if (x.ndim() == 0) return reshape(squeeze(flatten(x), axis), {});
  Shape shape = x.shape();
  Shape axes = resolve_axes("squeeze", axis, x.ndim());
  std::ranges::sort(axes, std::greater());
  for (const int64_t each : axes) {
    if (shape[each] == 1) {
      shape.erase(each);
    } else if (axis.list()) {
      fail<ShapeMismatch>("squeeze", "axis ", each, " of ", x.shape(), " has size ", shape[each],
                          "; it must be 1");
    }
  }
  return reshape(x, shape);
}

Tensor flatten(const Tensor& x, int64_t start_axis, int64_t end_axis) {
  check_defined("flatten", {x});
  Shape shape = x.ndim() == 0 ? Shape{1} : x.shape();
  const int64_t first = resolve_axis("flatten", start_axis, shape.size());
  const int64_t last = resolve_axis("flatten", end_axis, shape.size());
  if (first > last) {
    fail<InvalidArgument>("flatten", "start_axis ", start_axis, " comes after end_axis ", end_axis);
  }
  shape[first] = shape.range(first, last + 1).numel();
  for (int64_t axis = last; axis > first; --axis) shape.erase(axis);
  return reshape(x, shape);
}

Tensor flip(const Tensor& x, const Axes& axis) {
  check_defined("flip", {x});
  if (x.ndim() == 0) return reshape(flip(flatten(x), axis), {});
  Strides strides = x.strides();
  int64_t skipped = 0;
  for (const int64_t each : resolve_axes("flip", axis, x.ndim())) {
    if (x.shape()[each] < 2 || x.size() == 0) continue;
    skipped += (x.shape()[each] - 1) * strides[each];
    strides[each] = -strides[each];
  }
  return record(
      "flip", view_of(x, x.shape(), strides, skipped), {x}, {},
      [axis](const Backward& backward) { return Gradients{flip(backward.grad(), axis)}; });
}

Tensor moveaxis(const Tensor& x, const Axes& source, const Axes& destination) {
  check_defined("moveaxis", {x});
  if (x.ndim() == 0) return reshape(moveaxis(flatten(x), source, destination), {});
  const Shape from = resolve_axes("moveaxis", source, x.ndim());
  const Shape to = resolve_axes("moveaxis", destination, x.ndim());
  if (from.size() != to.size()) {
    fail<InvalidArgument>("moveaxis", "the source is ", from, ", the destination is ", to,
                          "; they must name as many axes");
  }
  Shape order = Shape::filled(x.ndim(), -1);
  for (int64_t i = 0; i < from.size(); ++i) order[to[i]] = from[i];
  for (int64_t axis = 0; axis < x.ndim(); ++axis) {
    if (std::ranges::count(from, axis) == 0) *std::ranges::find(order, -1) = axis;
  }
  return permute_dims(x, order);
}

Tensor diagonal(const Tensor& x, int64_t offset, int64_t axis1, int64_t axis2) {
  check_defined("diagonal", {x});
  const Shape axes = resolve_axes("diagonal", {axis1, axis2}, x.ndim());
  return view_part("diagonal", x, [offset, axes](const Tensor& whole) {
    return diagonal_of(whole, offset, axes[0], axes[1]);
  });
}

std::vector<Tensor> broadcast_arrays(const std::vector<Tensor>& arrays) {
  const std::vector<Operand> operands(arrays.begin(), arrays.end());
  check_defined("broadcast_arrays", operands);
  const Shape shape = broadcast_shape("broadcast_arrays", operands);
  std::vector<Tensor> views = arrays;
  for (Tensor& x : views) x = broadcast_to(x, shape);
  return views;
}

}  // namespace tenfuse
