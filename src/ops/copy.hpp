#pragma once

#include "expr/compile.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// Operand 0 as `dtype`: a copy, or a product with no epilogue.
const Formula& conversion_to(DType dtype);

/// What `assign` asks of its operands, but for their shapes.
void check_assignable(const Tensor& target, const Operand& source);

}  // namespace tenfuse
