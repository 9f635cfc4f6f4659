#pragma once

// Runs a formula as the epilogue of a matrix product. Every GEMM op goes through here.

#include <vector>

#include "expr/derive.hpp"
#include "ops/core/launch.hpp"

namespace tenfuse {

/// The dtype of the bare product of two tensors of `dtype`.
DType matmul_dtype(DType dtype);

/// The shape of `a @ b`, once they are found to agree in sizes, dtype and device.
Shape check_matmul(const char* op, const Tensor& a, const Tensor& b);

/// The formula's results in one differentiable kernel. Its operand 0 is `a @ b`, and the next are
/// `operands`, which broadcast to that. A result may be summed over rows if both are matrices.
std::vector<Tensor> apply_gemm(const char* op, const Tensor& a, const Tensor& b,
                               const Formula& formula, Operands operands);

/// As `apply_gemm`, but it records nothing, and returns all the outputs of `keeping`, which was
/// planned for this formula.
std::vector<Tensor> gemm_keeping(const char* op, const Tensor& a, const Tensor& b,
                                 const Formula& formula, Operands operands,
                                 const SavedForBackward& keeping);

/// Writes the formula's one result into `out`, which has its shape and dtype and may overlap
/// anything. Nothing is recorded.
void write_gemm(const char* op, const Tensor& a, const Tensor& b, const Formula& formula,
                Operands operands, const Tensor& out);

/// The gradients of `a` and of `b` from that of `a @ b`, one GEMM each. Each is laid out as its
/// operand is, and undefined if not wanted.
std::array<Tensor, 2> product_gradients(const Tensor& grad, const Tensor& a, const Tensor& b,
                                        bool wants_a, bool wants_b);

}  // namespace tenfuse
