#pragma once

#include <cstdint>
#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The limits of a floating dtype.
struct FloatInfo {
  int bits;
  /// The step from 1 to the next number.
  double eps;
  /// The finite extremes.
  double max;
  double min;
  double smallest_normal;
};

/// The limits of an integer dtype.
struct IntegerInfo {
  int bits;
  int64_t max;
  int64_t min;
};

/// The limits of a floating dtype. Throws DTypeMismatch for another.
TENFUSE_API FloatInfo finfo(DType dtype);
/// The limits of an integer dtype. Throws DTypeMismatch for another.
TENFUSE_API IntegerInfo iinfo(DType dtype);

/// The array API's kinds of dtype.
enum class DTypeKind : uint8_t {
  Bool,
  SignedInteger,
  UnsignedInteger,
  Integral,
  RealFloating,
  ComplexFloating,  ///< No dtype is.
  Numeric,          ///< All but bool.
};

/// Whether `dtype` is of that kind.
TENFUSE_API bool isdtype(DType dtype, DTypeKind kind);
/// Whether promotion can take `from` to `to`.
TENFUSE_API bool can_cast(DType from, DType to);
/// The dtype of the operands' sum. Numbers, and tensors with no axes, count only if they are of a
/// higher kind. Throws InvalidArgument if there are none.
TENFUSE_API DType result_type(const std::vector<Operand>& operands);

}  // namespace tenfuse
