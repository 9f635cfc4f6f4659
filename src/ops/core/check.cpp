#include "ops/core/check.hpp"

#include <optional>

#include "core/layout.hpp"
#include "ops/core/quantized.hpp"

namespace tenfuse {

int64_t resolve_axis(const char* op, int64_t axis, int64_t rank) {
  if (rank == 0)
    fail<InvalidArgument>(op, "axis ", axis, " is out of range; the tensor has no axes");
  if (axis < -rank || axis >= rank) {
    fail<InvalidArgument>(op, "axis ", axis, " is out of range for ", rank, " axes; use ", -rank,
                          " to ", rank - 1);
  }
  return axis < 0 ? axis + rank : axis;
}

void check_defined(const char* op, Operands operands) {
  for (const Operand& operand : operands) {
    if (operand.is_tensor() && !operand.tensor().defined()) {
      fail<InvalidArgument>(op, "an operand is an undefined tensor");
    }
  }
}

void check_floating(const char* op, const Tensor& x) {
  check_defined(op, {x});
  check_dense(op, x);
  if (!is_floating(x.dtype()) || itemsize(x.dtype()) == 1) {
    fail<DTypeMismatch>(op, "the tensor is ", x.dtype(),
                        "; convert it to float32, float64, float16 or bfloat16 with astype");
  }
}

Device common_device(const char* op, Operands operands) {
  std::optional<Device> device;
  for (const Operand& operand : operands) {
    const Tensor* tensor = tensor_of(operand);
    if (tensor == nullptr) continue;
    if (device && *device != tensor->device()) {
      fail<DeviceMismatch>(op, "operands are on ", *device, " and ", tensor->device(),
                           "; move them to one device with to()");
    }
    device = tensor->device();
  }
  if (!device) fail<InvalidArgument>(op, "at least one operand must be a tensor");
  return *device;
}

Shape broadcast_shape(const char* op, Operands operands) {
  Shape shape;
  for (const Operand& operand : operands) {
    if (const Tensor* x = tensor_of(operand)) shape = broadcast_shapes(shape, x->shape(), op);
  }
  return shape;
}

void check_same_dtype(const char* op, const char* name, const Tensor& x, DType dtype) {
  if (x.dtype() != dtype) {
    fail<DTypeMismatch>(op, name, " is ", x.dtype(), "; it must be ", dtype,
                        ", so convert it with astype");
  }
}

void check_weight_dtype(const char* op, const char* name, const Tensor& weight, const Tensor& x) {
  check_dense(op, x);
  if (!is_quantized(weight)) check_same_dtype(op, name, weight, x.dtype());
}

void check_same_shape(const char* op, const char* name, const Tensor& x, const Shape& shape) {
  if (x.shape() != shape) fail<ShapeMismatch>(op, name, " is ", x.shape(), "; it must be ", shape);
}

void check_alike(const char* op, const char* name, const Tensor& x, const Tensor& like) {
  check_defined(op, {x, like});
  check_same_shape(op, name, x, like.shape());
  check_same_dtype(op, name, x, like.dtype());
  common_device(op, {x, like});
}

void check_broadcasts(const char* op, const char* name, const Tensor& x, const Shape& shape) {
  if (!broadcasts_to(x.shape(), shape)) {
    fail<BroadcastIncompatible>(op, name, " is ", x.shape(), ", which does not broadcast to ",
                                shape);
  }
}

void check_writable_tensor(const char* op, const Tensor& target) {
  if (target.storage()->read_only()) {
    fail<InvalidArgument>(op, "the target is read-only; write to a clone of it");
  }
  if (may_overlap_itself(target)) {
    fail<InvalidArgument>(op, "the target's elements share memory (strides ", target.strides(),
                          "); write to a clone of it");
  }
}

}  // namespace tenfuse
