#pragma once

#include "tenfuse/expr.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// `x` if it is row-major already, else a row-major copy.
TENFUSE_API Tensor contiguous(const Tensor& x);
/// A row-major copy.
TENFUSE_API Tensor clone(const Tensor& x);

/// `x` converted to `dtype`. Floats round to the nearest even, through float32; float8_e4m3fn,
/// which has no infinity, saturates. A float becomes an integer by
/// truncation, saturating at 32 or 64 bits, with NaN as 0; narrower integers wrap.
inline Tensor astype(const Tensor& x, DType dtype) { return x.astype(dtype); }
inline Expr astype(const Expr& x, DType dtype) { return x.astype(dtype); }

/// Writes `source` into `target`, broadcast and converted; it may overlap `target` or be on another
/// device. A write is not recorded, so where a gradient would be lost it throws InvalidArgument:
/// use `no_grad`, or `where`. So does a read-only or broadcast `target`.
TENFUSE_API void assign(const Tensor& target, const Operand& source);

}  // namespace tenfuse
