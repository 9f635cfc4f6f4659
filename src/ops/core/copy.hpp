#pragma once

#include "expr/compile.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// Operand 0 as `dtype`: a copy, or a GEMM with no epilogue.
const Formula& conversion_to(DType dtype);

/// `x` on `device`, where the caller makes it `dtype`. A device may lack float64, so that is
/// converted on the way, while it is in the host's memory.
Tensor moved_for(const Tensor& x, Device device, DType dtype);

/// What `assign` asks of its operands, but for their shapes.
void check_assignable(const Tensor& target, const Operand& source);

}  // namespace tenfuse
