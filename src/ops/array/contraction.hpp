#pragma once

#include <span>

#include "ops/array/einsum_equation.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The product of the operands, summed over the labels that the result lacks. They are defined, and
/// have the ranks that the equation gives them.
Tensor contract(const char* op, const EinsumEquation& equation, std::span<const Tensor> operands);

}  // namespace tenfuse
