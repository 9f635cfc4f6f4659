#pragma once

#include <vector>

#include "ops/core/fused_pair.hpp"
#include "tenfuse/ops/activation.hpp"

namespace tenfuse {

/// GEMMs over rows that are cut into groups. Nothing here validates.
class Groups {
 public:
  /// `ends` is contiguous int32 [groups].
  Groups(const char* op, Tensor ends) : op_(op), ends_(std::move(ends)) {}

  /// The formula as the epilogue of `a[rows of g] @ b[g]`. An operand broadcasts to
  /// [groups, rows, columns], and rows of no group give zeros. Not recorded.
  std::vector<Tensor> gemm(const Tensor& a, const Tensor& b, const Formula& formula,
                           Operands operands) const;

  /// The same with no epilogue but an optional `addend`. Differentiable.
  Tensor matmul(const Tensor& a, const Tensor& b, const Tensor& addend = {}) const;
  /// `left[rows of g]ᵀ @ right[rows of g]` for each group, as `dtype`. Differentiable.
  Tensor wgrad(const Tensor& left, const Tensor& right, DType dtype) const;

 private:
  const char* op_;
  Tensor ends_;
};

/// The `wanted` gradients of a map's operands, derived so that they read nothing else.
autograd::Gradients map_gradients(const char* op, const Formula& formula,
                                  std::vector<Operand> operands, const Tensor& grad, Mask wanted);

/// `operands`, and then the activation's numbers.
std::vector<Operand> with_numbers(std::vector<Operand> operands,
                                  const ActivationFunction& activation);

using BackwardStep = std::vector<Tensor> (*)(const Tensor&, std::span<const Tensor>,
                                             std::span<const Tensor>, const ActivationFunction&,
                                             const std::vector<bool>&);

/// Puts a forward step's `outputs` on the tape, and returns the result.
Tensor record_step(const char* op, const std::vector<Tensor>& inputs,
                   const std::vector<Tensor>& outputs, const ActivationFunction& activation,
                   BackwardStep step);

}  // namespace tenfuse
