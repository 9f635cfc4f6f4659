#pragma once

// The epilogue of most layers, `activation(sums + bias + skip) + residual`, as one loop.

#include <optional>

#include "cpu/matrix.hpp"
#include "tenfuse/scalar_op.hpp"

namespace tenfuse::cpu {

/// All have dense rows, of any length. `sums` is float32, and the others share one dtype. Those
/// after `result` may have no data, and are then left out.
struct LayerOperands {
  Matrix sums{};
  Matrix result{};
  Matrix bias{};
  Matrix skip{};
  Matrix residual{};
  /// Gets `sums + bias + skip`, before `residual` is read.
  Matrix preactivation{};
};

using LayerKernel = void (*)(const LayerOperands& operands, Extent extent);
/// Gives the bits of the interpreter's separate loops. Null for what has no such kernel.
LayerKernel layer_kernel(std::optional<UnaryOp> activation, DType dtype);

}  // namespace tenfuse::cpu
