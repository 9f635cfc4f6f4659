#pragma once

// Runs a formula as the epilogue of a GEMM. Every matmul op goes through here.

#include <vector>

#include "ops/core/fused_pair.hpp"

namespace tenfuse {

/// The dtype of `a @ b` for operands of `dtype`.
DType matmul_dtype(DType dtype);

/// The shape of `a @ b`, once they are found to agree in sizes, dtype and device.
Shape check_matmul(const char* op, const Tensor& a, const Tensor& b);

/// Validates. The formula's operand 0 is `a @ b`, and the next are `operands`, which broadcast to
/// that.
ProgramCall gemm_call(const char* op, const Tensor& a, const Tensor& b, const Formula& formula,
                      Operands operands);

/// The results of such a call, in one differentiable kernel.
std::vector<Tensor> apply_gemm(const char* op, const Tensor& a, const Tensor& b,
                               const Formula& formula, Operands operands);

/// Launches the call's program, or a form of it with more outputs. Nothing is recorded.
void run_gemm(const ProgramCall& call, const Program& program, std::span<const Tensor> outputs);

/// `forward` of two calls with the same `a` and shape, in one kernel if the backend can. `first`
/// only rounds its product, into `product`, which `second` may read. Nothing is recorded.
std::vector<Tensor> forward_pair(const ProgramCall& first, const Tensor& product,
                                 const ProgramCall& second);

/// Writes the call's one result into `out`, which has its shape and dtype and may overlap anything.
/// Nothing is recorded.
void write_gemm(const ProgramCall& call, const Tensor& out);

/// The gradients of `a` and of `b`, one GEMM each, and each laid out as its operand is.
ProgramBackward::Through matmul_backward(const Tensor& a, const Tensor& b);

}  // namespace tenfuse
