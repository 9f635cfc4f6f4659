#include "tenfuse/ops/indexing.hpp"

#include "autograd/engine.hpp"
#include "backend/dispatch.hpp"
#include "ops/array/indexing.hpp"
#include "ops/core/launch.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/views.hpp"
#include "tenfuse/quantized.hpp"

namespace tenfuse {
namespace {

using autograd::Backward;
using autograd::Gradients;

void check_has_entries(const char* op, const Shape& shape, int64_t axis, const Tensor& index) {
  if (shape[axis] == 0 && index.size() > 0) {
    fail<IndexOutOfRange>(op, "axis ", axis, " of ", shape,
                          " is empty, so every index is out of range");
  }
}

}  // namespace

void add_along(const char* op, const Tensor& target, int64_t axis, const Tensor& index,
               const Tensor& source) {
  if (source.size() == 0) return;
  dispatch(IndexAddDesc{op, AxisView(target, axis), AxisView(index, axis), AxisView(source, axis)});
}

Tensor scatter_along(const char* op, const Tensor& base, const Shape& shape, int64_t axis,
                     const Tensor& index, const Tensor& source) {
  check_has_entries(op, shape, axis, index);
  const DType wide = compute_type(source.dtype());
  const Tensor target = empty(shape, {.dtype = wide, .device = source.device()});
  assign(target, base.defined() ? Operand(base.detach()) : Operand(0));
  add_along(op, target, axis, index, source.detach().astype(wide));
  return autograd::record(
      op, target.astype(source.dtype()), {base, source}, {index},
      [op, axis](const Backward& backward) {
        const Tensor& grad = backward.grad();
        return Gradients{
            grad, backward.wants[1] ? gather_along(op, grad, axis, backward.saved[0]) : Tensor()};
      });
}

Tensor spread_indices(const char* op, const Tensor& x, int64_t axis, const Tensor& index) {
  check_index_dtype(op, "index", index);
  common_device(op, {x, index});
  if (index.ndim() > 1)
    fail<ShapeMismatch>(op, "index is ", index.shape(), "; it must have one axis");
  Shape list = Shape::filled(x.ndim(), 1);
  Shape shape = x.shape();
  list[axis] = shape[axis] = index.size();
  // With another axis empty, no kernel will see the indices.
  if (shape.numel() == 0) check_indices(op, index, x.shape()[axis]);
  return broadcast_to(reshape(index, list), shape);
}

void check_index_dtype(const char* op, const char* name, const Tensor& index) {
  if (index.dtype() != DType::Int64 && index.dtype() != DType::Int32) {
    fail<DTypeMismatch>(op, name, " is ", index.dtype(), "; it must be int64 or int32");
  }
}

void check_indices(const char* op, const Tensor& index, int64_t extent) {
  if (index.size() == 0) return;
  const Tensor element = empty({1}, {.dtype = DType::Int32, .device = index.device()});
  gather_along(op, broadcast_to(element, {extent}), 0, reshape(index, {-1}));
}

Tensor gather_along(const char* op, const Tensor& x, int64_t axis, const Tensor& index) {
  check_has_entries(op, x.shape(), axis, index);
  const Tensor y = empty(index.shape(), {.dtype = x.dtype(), .device = x.device()});
  if (y.size() > 0)
    dispatch(IndexSelectDesc{op, AxisView(x, axis), AxisView(index, axis), AxisView(y, axis)});
  return autograd::record(
      op, y, {x}, {index}, [op, axis, shape = x.shape()](const Backward& backward) {
        const Tensor &grad = backward.grad(), &used = backward.saved[0];
        const bool is_wide = grad.dtype() == compute_type(grad.dtype());
        const Tensor total = is_wide ? autograd::take_gradient_so_far(0, clone) : Tensor();
        if (!total.defined()) return Gradients{scatter_along(op, {}, shape, axis, used, grad)};
        add_along(op, total, axis, used, grad);
        return Gradients{total};
      });
}

Tensor dequantized_rows(const char* op, const Tensor& matrix, const Tensor& index) {
  const QuantizedTensor table(matrix);
  if (table.is_transposed()) {
    fail<InvalidArgument>(op, "the weight is the transpose of a quantized tensor; its blocks must ",
                          "lie along its rows");
  }
  const Tensor blocks = table.blocks();
  const Tensor places = broadcast_to(index, {index.size(), blocks.shape()[1]});
  return QuantizedTensor(gather_along(op, blocks, 0, places), table.format())
      .dequantize(matrix.dtype());
}

Tensor index_select(const Tensor& x, int64_t axis, const Tensor& index) {
  constexpr const char* kOp = "index_select";
  check_defined(kOp, {x, index});
  if (x.ndim() == 0) {
    const Tensor y = index_select(reshape(x, {1}), axis, index);
    return y.size() == 1 ? reshape(y, {}) : y;
  }
  axis = resolve_axis(kOp, axis, x.ndim());
  return gather_along(kOp, x, axis, spread_indices(kOp, x, axis, index));
}

Tensor index_add(const Tensor& x, int64_t axis, const Tensor& index, const Tensor& source) {
  constexpr const char* kOp = "index_add";
  check_defined(kOp, {x, index, source});
  if (x.ndim() == 0) {
    const Tensor terms = source.ndim() == 0 ? reshape(source, {1}) : source;
    return reshape(index_add(reshape(x, {1}), axis, index, terms), {});
  }
  axis = resolve_axis(kOp, axis, x.ndim());
  const Tensor indices = spread_indices(kOp, x, axis, index);
  check_same_shape(kOp, "source", source, indices.shape());
  check_same_dtype(kOp, "source", source, x.dtype());
  common_device(kOp, {x, source});
  return scatter_along(kOp, x, x.shape(), axis, indices, source);
}

}  // namespace tenfuse
