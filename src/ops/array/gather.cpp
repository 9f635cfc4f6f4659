#include "tenfuse/ops/gather.hpp"

#include "ops/array/axes.hpp"
#include "ops/array/gather.hpp"
#include "ops/array/indexing.hpp"
#include "ops/array/joining.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/number_range.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/sorting.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

/// Returns `axis`, resolved.
int64_t check_index(const char* op, const char* name, const Tensor& x, const Tensor& index,
                    int64_t axis) {
  check_defined(op, {x, index});
  check_index_dtype(op, name, index);
  common_device(op, {x, index});
  if (index.ndim() != x.ndim()) {
    fail<ShapeMismatch>(op, "x is ", x.shape(), ", ", name, " is ", index.shape(),
                        "; they must have as many axes");
  }
  return resolve_axis(op, axis, x.ndim());
}

/// As in PyTorch, a tensor with no axes stands for a vector of one element.
bool lacks_axes(const Tensor& x) { return x.defined() && x.ndim() == 0; }
Tensor with_an_axis(const Tensor& x) { return lacks_axes(x) ? reshape(x, {1}) : x; }

/// The first entries of `x` along each axis, as many as `shape` has.
Tensor corner(const char* op, const char* name, Tensor x, const Tensor& index, const Shape& shape) {
  const Shape whole = x.shape();
  for (int64_t axis = 0; axis < shape.size(); ++axis) {
    if (whole.size() != shape.size() || whole[axis] < shape[axis]) {
      fail<ShapeMismatch>(op, name, " is ", whole, ", index is ", index.shape(), "; ", name,
                          " must be at least ", shape);
    }
    if (whole[axis] > shape[axis]) x = slice(x, axis, 0, shape[axis]);
  }
  return x;
}

/// The part of `x` that `index` can reach.
Tensor reach_of(const char* op, const Tensor& x, int64_t axis, const Tensor& index) {
  return corner(op, "x", x, index, with_size(index.shape(), axis, x.shape()[axis]));
}

Tensor source_for(const char* op, const Tensor& x, const Tensor& index, const Tensor& source) {
  check_defined(op, {source});
  check_same_dtype(op, "source", source, x.dtype());
  common_device(op, {x, source});
  return corner(op, "source", source, index, index.shape());
}

/// `x` with `part` in place of its corner.
Tensor with_corner(const char* op, const Tensor& x, const Tensor& part) {
  for (int64_t axis = 0; axis < x.ndim(); ++axis) {
    const int64_t size = part.shape()[axis];
    if (size == x.shape()[axis]) continue;
    const Tensor head = with_corner(op, slice(x, axis, 0, size), part);
    return join(op, std::array{head, slice(x, axis, size, {})}, axis);
  }
  return part;
}

}  // namespace

Tensor wrap_indices(const char* op, const Tensor& index, int64_t extent) {
  // One that is too low stays as it is, for the error to name it.
  const Formula& formula = cached_formula([] {
    const auto [given, extent] = operands<2>();
    const Expr index = given.astype(DType::Int64);
    return where((index < 0) * (index + extent >= 0), index + extent, index);
  });
  return apply_map(op, formula, {index, extent})[0];
}

SortedIndices::SortedIndices(const char* op, const Tensor& index, int64_t axis)
    : order(argsort(index, axis)) {
  values = gather_along(op, index, axis, order);
  const Tensor end =
      ones(with_size(index.shape(), axis, 1), {.dtype = DType::Bool, .device = index.device()});
  is_last =
      join(op, std::array{slice(values, axis, 0, -1) != slice(values, axis, 1, {}), end}, axis);
}

Tensor last_writers(const char* op, const Shape& shape, int64_t axis, const Tensor& index) {
  const SortedIndices sorted(op, index, axis);
  return scatter_along(op, {}, shape, axis, sorted.values, (sorted.order + 1) * sorted.is_last);
}

Tensor take(const Tensor& x, const Tensor& indices, std::optional<int64_t> axis) {
  constexpr const char* kOp = "take";
  check_defined(kOp, {x, indices});
  check_index_dtype(kOp, "indices", indices);
  if (!axis || x.ndim() == 0) return take(flatten(x), indices, axis.value_or(0));
  const int64_t along = resolve_axis(kOp, *axis, x.ndim());
  Shape shape = x.shape();
  shape.erase(along);
  for (int64_t i = 0; i < indices.ndim(); ++i) shape.insert(along + i, indices.shape()[i]);
  const Tensor list = flatten(wrap_indices(kOp, indices, x.shape()[along]));
  return reshape(gather_along(kOp, x, along, spread_indices(kOp, x, along, list)), shape);
}

Tensor take_along_axis(const Tensor& x, const Tensor& indices, int64_t axis) {
  constexpr const char* kOp = "take_along_axis";
  if (lacks_axes(x) && lacks_axes(indices)) return take(x, indices, axis);
  axis = check_index(kOp, "indices", x, indices, axis);
  const int64_t extent = x.shape()[axis];
  const Shape shape = broadcast_shapes(with_size(x.shape(), axis, 1), indices.shape(), kOp);
  const Tensor index = wrap_indices(kOp, indices, extent);
  if (shape.numel() == 0) check_indices(kOp, index, extent);
  return gather_along(kOp, broadcast_to(x, with_size(shape, axis, extent)), axis,
                      broadcast_to(index, shape));
}

Tensor gather(const Tensor& x, int64_t axis, const Tensor& index) {
  constexpr const char* kOp = "gather";
  if (lacks_axes(x) || lacks_axes(index))
    return reshape(gather(with_an_axis(x), axis, with_an_axis(index)), index.shape());
  axis = check_index(kOp, "index", x, index, axis);
  return gather_along(kOp, reach_of(kOp, x, axis, index), axis, index);
}

Tensor scatter_add(const Tensor& x, int64_t axis, const Tensor& index, const Tensor& source) {
  constexpr const char* kOp = "scatter_add";
  if (lacks_axes(x) || lacks_axes(index)) {
    const Tensor y = scatter_add(with_an_axis(x), axis, with_an_axis(index), with_an_axis(source));
    return reshape(y, x.shape());
  }
  axis = check_index(kOp, "index", x, index, axis);
  const Tensor base = reach_of(kOp, x, axis, index);
  return with_corner(
      kOp, x,
      scatter_along(kOp, base, base.shape(), axis, index, source_for(kOp, x, index, source)));
}

Tensor scatter(const Tensor& x, int64_t axis, const Tensor& index, const Operand& source) {
  constexpr const char* kOp = "scatter";
  if (lacks_axes(x) || lacks_axes(index)) {
    const Operand values = source.is_tensor() ? with_an_axis(source.tensor()) : source;
    return reshape(scatter(with_an_axis(x), axis, with_an_axis(index), values), x.shape());
  }
  axis = check_index(kOp, "index", x, index, axis);
  const Tensor base = reach_of(kOp, x, axis, index);
  if (!source.is_tensor()) check_in_range(kOp, source.number(), x.dtype());
  const Tensor values =
      source.is_tensor()
          ? source_for(kOp, x, index, source.tensor())
          : broadcast_to(full({}, source.number(), {.dtype = x.dtype(), .device = x.device()}),
                         index.shape());
  if (index.size() == 0) return scatter_add(x, axis, index, values);
  const Tensor writer = last_writers(kOp, base.shape(), axis, index);
  const Tensor written = gather_along(kOp, values, axis, maximum(writer - 1, 0));
  return with_corner(kOp, x, where(writer > 0, written, base));
}

}  // namespace tenfuse
