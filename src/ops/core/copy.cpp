#include "tenfuse/ops/copy.hpp"

#include "ops/core/apply_map.hpp"
#include "ops/core/copy.hpp"
#include "ops/core/number_range.hpp"
#include "ops/core/quantized.hpp"

namespace tenfuse {

const Formula& conversion_to(DType dtype) {
  return cached_formula([](DType dtype) { return Result{Expr::operand(0), dtype}; }, dtype);
}

Tensor clone(const Tensor& x) {
  check_defined("clone", {x});
  return apply_map("clone", conversion_to(x.dtype()), {x})[0];
}

Tensor contiguous(const Tensor& x) {
  check_defined("contiguous", {x});
  return x.is_contiguous() ? x : clone(x);
}

Tensor Tensor::astype(DType dtype) const {
  check_defined("astype", {*this});
  if (is_quantized(*this)) return quantized_as(*this, dtype);
  return dtype == this->dtype() ? *this : apply_map("astype", conversion_to(dtype), {*this})[0];
}

Tensor moved_for(const Tensor& x, Device device, DType dtype) {
  const bool converts = x.dtype() == DType::Float64 && x.device() != device;
  return (converts ? x.to(Device()).astype(dtype) : x).to(device);
}

void check_assignable(const Tensor& target, const Operand& source) {
  check_defined("assign", {target, source});
  if (tracked_operands("assign", {target, source}) != 0) {
    fail<InvalidArgument>("assign",
                          "a write in place is not recorded, and a tensor here requires a "
                          "gradient; use no_grad, or build a new tensor with where");
  }
  if (!source.is_tensor()) check_in_range("assign", source.number(), target.dtype());
  check_writable_tensor("assign", target);
}

void assign(const Tensor& target, const Operand& source) {
  check_assignable(target, source);
  if (source.is_tensor()) check_broadcasts("assign", "the source", source.tensor(), target.shape());
  const Operand local =
      source.is_tensor() ? moved_for(source.tensor(), target.device(), target.dtype()) : source;
  write_map("assign", conversion_to(target.dtype()), {local}, {target});
}

}  // namespace tenfuse
