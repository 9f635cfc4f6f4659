#pragma once

#include <optional>

#include "ops/core/fused_pair.hpp"
#include "tenfuse/ops/layer_steps.hpp"
#include "tenfuse/ops/matmul.hpp"

namespace tenfuse {

/// The [N, K] weight as the right operand of `x`. Its error gives the sizes as the caller has them.
Tensor transposed_weight(const char* op, const char* name, const Tensor& x, const Tensor& weight);

/// `activation(x @ weightᵀ + bias) + residual` as a step of a block, whose errors call the weight
/// `name`. Both directions are recorded where a tensor is tracked.
class LinearStep {
 public:
  LinearStep(const char* op, const char* name, const Tensor& x, const Tensor& weight,
             const GemmOptions& terms = {});

  /// Unless `keep`, there is only the output.
  steps::LinearForward forward(bool keep = false) const;
  /// `kept` is what forward kept, or else its output. With a `gemm`, `grad` is undefined.
  steps::LinearGradients backward(const Tensor& grad, const Tensor& kept,
                                  steps::LinearWanted wanted, const BackwardGemm& gemm = {}) const;

 private:
  ProgramCall call_;
  /// For a function as the activation: the call that also gives its input. Backward then reads the
  /// same thing whatever the function, and whether or not there was a residual.
  std::optional<ProgramCall> keeping_;
};

/// The plan of a call whose second result is all that backward reads beside these `operands`.
SavedForBackward reading_second_result(const ProgramCall& call, Mask operands = 0);

/// `bias`, or if it is wanted and not at hand, a stand-in for it: backward never reads a bias.
Tensor bias_for_backward(const Tensor& bias, bool wanted, const Tensor& x, const Tensor& weight);

}  // namespace tenfuse
