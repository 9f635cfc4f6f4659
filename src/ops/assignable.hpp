#pragma once

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// What `assign` asks of its operands, but for their shapes.
void check_assignable(const Tensor& target, const Operand& source);

}  // namespace tenfuse
