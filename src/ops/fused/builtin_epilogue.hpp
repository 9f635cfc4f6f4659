#pragma once

#include <vector>

#include "ops/core/launch.hpp"
#include "tenfuse/ops/matmul.hpp"

namespace tenfuse {

/// `activation(alpha * acc + beta * c + bias) + residual`, with the terms that `options` has.
struct BuiltinEpilogue {
  /// Validates `options` against `a @ b`. With `keep`, there is a second result: the value that the
  /// activation's gradient reads.
  BuiltinEpilogue(const char* op, const Tensor& a, const Tensor& b, const GemmOptions& options,
                  bool keep = false);

  const Formula* formula;
  std::vector<Operand> operands;
};

/// The gradient of the pre-activation from that of the activation (operand 0) and the kept value
/// (operand 1), as `dtype`. With `summed`, its column sums are a second result.
const Formula& activation_gradient_formula(Activation activation, DType dtype, bool summed);

}  // namespace tenfuse
