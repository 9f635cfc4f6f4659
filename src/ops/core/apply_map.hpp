#pragma once

// Runs formulas over tensors. Every elementwise op goes through here.

#include <vector>

#include "autograd/tape.hpp"
#include "expr/derive.hpp"
#include "ops/core/launch.hpp"

namespace tenfuse {

/// The formula's results over the broadcast operands, in one differentiable kernel.
std::vector<Tensor> apply_map(const char* op, const Formula& formula, Operands operands);

/// The program's outputs over `shape`. Nothing is validated or recorded.
std::vector<Tensor> run_map(const char* op, const Program& program, const Shape& shape,
                            Device device, Operands operands);

/// Writes the formula's results into `targets`, which share a shape that the operands broadcast to,
/// and have the results' dtypes. An operand may overlap them. Nothing is recorded.
void write_map(const char* op, const Formula& formula, Operands operands,
               autograd::TensorList targets);

/// The operands that need a gradient.
Mask tracked_operands(const char* op, Operands operands);

}  // namespace tenfuse
