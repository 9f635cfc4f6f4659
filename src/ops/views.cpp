#include "tenfuse/ops/views.hpp"

#include <algorithm>
#include <numeric>

#include "autograd/tape.hpp"
#include "core/layout.hpp"
#include "ops/check.hpp"
#include "ops/sum_to.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"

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

Tensor among_zeros(const Tensor& x, const Shape& shape, Range range);

Tensor take_range(const Tensor& x, Range range) {
  Shape shape = x.shape();
  Strides strides = x.strides();
  shape[range.axis] = range.count;
  const int64_t skipped = range.count > 0 ? range.first * strides[range.axis] : 0;
  if (range.count > 1) strides[range.axis] *= range.step;
  return record("slice", view_of(x, shape, strides, skipped), {x}, {},
                [whole = x.shape(), range](const Backward& backward) {
                  return Gradients{among_zeros(backward.grad(), whole, range)};
                });
}

/// The transpose of `take_range`.
Tensor among_zeros(const Tensor& x, const Shape& shape, Range range) {
  const Tensor whole = zeros(shape, {.dtype = x.dtype(), .device = x.device()});
  assign(take_range(whole, range), x.detach());
  return record("slice", whole, {x}, {}, [range](const Backward& backward) {
    return Gradients{take_range(backward.grad(), range)};
  });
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

Tensor squeeze(const Tensor& x, int64_t axis) {
  axis = resolve_axis("squeeze", axis, x.ndim());
  Shape shape = x.shape();
  if (shape[axis] != 1) {
    fail<ShapeMismatch>("squeeze", "axis ", axis, " of ", shape, " has size ", shape[axis],
                        "; it must be 1");
  }
  shape.erase(axis);
  return reshape(x, shape);
}

}  // namespace tenfuse
