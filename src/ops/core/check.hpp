#pragma once

// The checks that ops share. Each throws in the name of `op`.

#include <initializer_list>
#include <span>
#include <vector>

#include "core/fail.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// Operands that an op spells out in braces, or has at hand. An undefined tensor among them is an
/// absent one, which the kernel does not read.
class Operands : public std::span<const Operand> {
 public:
  Operands(std::initializer_list<Operand> operands) : span(operands.begin(), operands.size()) {}
  Operands(const std::vector<Operand>& operands) : span(operands) {}
  Operands(std::span<const Operand> operands) : span(operands) {}
};

/// The operand's tensor; null for a number or an absent one.
inline const Tensor* tensor_of(const Operand& operand) {
  return operand.is_tensor() && operand.tensor().defined() ? &operand.tensor() : nullptr;
}

/// `axis` in [0, rank).
int64_t resolve_axis(const char* op, int64_t axis, int64_t rank);

void check_defined(const char* op, Operands operands);
/// float64, float32, float16 or bfloat16, and not quantized.
void check_floating(const char* op, const Tensor& x);
/// The device of the tensors, of which there must be at least one.
Device common_device(const char* op, Operands operands);
/// The shape that the tensors broadcast to together.
Shape broadcast_shape(const char* op, Operands operands);
void check_same_dtype(const char* op, const char* name, const Tensor& x, DType dtype);
/// `weight` is quantized, or has the dtype of `x`.
void check_weight_dtype(const char* op, const char* name, const Tensor& weight, const Tensor& x);
void check_same_shape(const char* op, const char* name, const Tensor& x, const Shape& shape);
/// `x` has the shape, dtype and device of `like`.
void check_alike(const char* op, const char* name, const Tensor& x, const Tensor& like);
void check_broadcasts(const char* op, const char* name, const Tensor& x, const Shape& shape);
/// `target` is neither read-only nor broadcast.
void check_writable_tensor(const char* op, const Tensor& target);

}  // namespace tenfuse
