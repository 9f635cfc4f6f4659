#include "tenfuse/dtype_info.hpp"

#include <cmath>
#include <limits>

#include "expr/typing.hpp"
#include "ops/core/check.hpp"

namespace tenfuse {
namespace {

using Strength = ValueType::Strength;

/// For a format whose largest exponent stands for infinity.
FloatInfo ieee_format(int exponent_bits, int fraction_bits) {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double eps = std::ldexp(1, -fraction_bits);
  const double max = std::ldexp(2 - eps, bias);
  return {1 + exponent_bits + fraction_bits, eps, max, -max, std::ldexp(1, 1 - bias)};
}

template <class T>
IntegerInfo limits_of() {
  return {8 * sizeof(T), std::numeric_limits<T>::max(), std::numeric_limits<T>::min()};
}

ValueType value_type_of(const Operand& operand) {
  if (const Tensor* x = tensor_of(operand))
    return {x->dtype(), x->ndim() == 0 ? Strength::ZeroDim : Strength::Tensor};
  const DType dtype = operand.number().dtype();
  return {is_floating(dtype) ? DType::Float32 : dtype, Strength::Number};
}

}  // namespace

FloatInfo finfo(DType dtype) {
  if (dtype == DType::Float64) return ieee_format(11, 52);
  if (dtype == DType::Float32) return ieee_format(8, 23);
  if (dtype == DType::Float16) return ieee_format(5, 10);
  if (dtype == DType::BFloat16) return ieee_format(8, 7);
  if (dtype == DType::Float8E5M2) return ieee_format(5, 2);
  if (dtype == DType::Float8E4M3FN) return {8, 0x1p-3, 448, -448, 0x1p-6};
  fail<DTypeMismatch>("finfo", dtype, " is not a floating dtype; for an integer one, use iinfo");
}

IntegerInfo iinfo(DType dtype) {
  if (dtype == DType::Int64) return limits_of<int64_t>();
  if (dtype == DType::Int32) return limits_of<int32_t>();
  if (dtype == DType::Int8) return limits_of<int8_t>();
  if (dtype == DType::UInt8) return limits_of<uint8_t>();
  fail<DTypeMismatch>("iinfo", dtype, " is not an integer dtype; for a floating one, use finfo");
}

bool isdtype(DType dtype, DTypeKind kind) {
  switch (kind) {
    case DTypeKind::Bool:
      return dtype == DType::Bool;
    case DTypeKind::SignedInteger:
      return is_integer(dtype) && dtype != DType::UInt8;
    case DTypeKind::UnsignedInteger:
      return dtype == DType::UInt8;
    case DTypeKind::Integral:
      return is_integer(dtype);
    case DTypeKind::RealFloating:
      return is_floating(dtype);
    case DTypeKind::Numeric:
      return dtype != DType::Bool;
    case DTypeKind::ComplexFloating:
      break;
  }
  return false;
}

bool can_cast(DType from, DType to) { return promote_types(from, to) == to; }

DType result_type(const std::vector<Operand>& operands) {
  if (operands.empty()) fail<InvalidArgument>("result_type", "it needs at least one operand");
  check_defined("result_type", operands);
  // Those of one strength promote among themselves first, so that their order does not matter.
  ValueType result = {DType::Bool, Strength::Number};
  for (const Strength strength : {Strength::Number, Strength::ZeroDim, Strength::Tensor}) {
    ValueType group = {DType::Bool, strength};
    for (const Operand& operand : operands) {
      if (value_type_of(operand).strength == strength)
        group = promote(group, value_type_of(operand));
    }
    result = promote(result, group);
  }
  return result.dtype;
}

}  // namespace tenfuse
