#pragma once

// Making and applying masks, each in one kernel. Operands broadcast.

#include <cstdint>

#include "tenfuse/expr.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// `x`, in its own dtype, with `value` wherever the bool `mask` holds. Differentiable.
TENFUSE_API Tensor masked_fill(const Tensor& x, const Tensor& mask, const Operand& value);
TENFUSE_API Expr masked_fill(const Expr& x, const Expr& mask, const Expr& value);

/// For int64 or int32 classes, int64 zeros with a new last axis that has a 1 at each class. With -1
/// classes there is one more than the largest, which waits for the device. Throws IndexOutOfRange.
TENFUSE_API Tensor one_hot(const Tensor& x, int64_t num_classes = -1);

/// Whether the two are equal, or finite with `|a - b| <= atol + rtol * |b|`, as bool.
TENFUSE_API Tensor isclose(const Operand& a, const Operand& b, double rtol = 1e-5,
                           double atol = 1e-8, bool equal_nan = false);
/// Whether `isclose` holds everywhere. Waits for the device.
TENFUSE_API bool allclose(const Operand& a, const Operand& b, double rtol = 1e-5,
                          double atol = 1e-8, bool equal_nan = false);

}  // namespace tenfuse
