#pragma once

// The forward and backward steps of the fused layers, for a host framework that keeps its own tape.
// A forward step returns what its backward step needs. A gradient that is not wanted is undefined,
// and is not computed. A residual's gradient is `grad` itself.

#include <span>
#include <vector>

#include "tenfuse/ops/activation.hpp"
#include "tenfuse/ops/fused.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse::steps {

/// Whether an activation's backward reads its output (ReLU, sigmoid, tanh) rather than its input.
/// That of a function reads its input.
TENFUSE_API bool backward_reads_output(Activation activation);

struct LinearForward {
  Tensor output;
  /// What the activation's backward reads. Undefined with no activation, and where `output` is
  /// that value: if `backward_reads_output` and there is no residual.
  Tensor kept;
};

struct LinearWanted {
  bool x = true;
  bool weight = true;
  bool bias = true;
};

struct LinearGradients {
  Tensor x;
  Tensor weight;
  Tensor bias;
};

TENFUSE_API LinearForward linear_forward(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                         const ActivationFunction& activation,
                                         const Tensor& residual);
/// `kept` is the forward step's, or its output where that is the value. `bias` gives its gradient
/// a shape and a dtype; they default to [N] and that of `x`.
TENFUSE_API LinearGradients linear_backward(const Tensor& grad, const Tensor& x,
                                            const Tensor& weight, const Tensor& kept,
                                            const ActivationFunction& activation,
                                            LinearWanted wanted, const Tensor& bias = {});

struct MlpForward {
  Tensor output;
  Tensor hidden;
  /// The first layer's `LinearForward::kept`.
  Tensor kept;
};

struct MlpWanted {
  bool x = true;
  bool w1 = true;
  bool b1 = true;
  bool w2 = true;
  bool b2 = true;
};

struct MlpGradients {
  Tensor x;
  Tensor w1;
  Tensor b1;
  Tensor w2;
  Tensor b2;
};

TENFUSE_API MlpForward mlp_forward(const Tensor& x, const Tensor& w1, const Tensor& b1,
                                   const Tensor& w2, const Tensor& b2,
                                   const ActivationFunction& activation, const Tensor& residual);
/// With `hidden` undefined, it and `kept` are computed again.
TENFUSE_API MlpGradients mlp_backward(const Tensor& grad, const Tensor& x, const Tensor& w1,
                                      const Tensor& b1, const Tensor& w2, const Tensor& hidden,
                                      const Tensor& kept, const ActivationFunction& activation,
                                      MlpWanted wanted);

struct GatedMlpForward {
  Tensor output;
  /// `x @ w_gateᵀ` and `x @ w_upᵀ`.
  Tensor gate;
  Tensor up;
};

struct GatedMlpWanted {
  bool x = true;
  bool w_gate = true;
  bool w_up = true;
  bool w_down = true;
};

struct GatedMlpGradients {
  Tensor x;
  Tensor w_gate;
  Tensor w_up;
  Tensor w_down;
};

TENFUSE_API GatedMlpForward gated_mlp_forward(const Tensor& x, const Tensor& w_gate,
                                              const Tensor& w_up, const Tensor& w_down,
                                              const ActivationFunction& activation,
                                              const Tensor& residual);
/// With `gate` undefined, it and `up` are computed again.
TENFUSE_API GatedMlpGradients gated_mlp_backward(const Tensor& grad, const Tensor& x,
                                                 const Tensor& w_gate, const Tensor& w_up,
                                                 const Tensor& w_down, const Tensor& gate,
                                                 const Tensor& up,
                                                 const ActivationFunction& activation,
                                                 GatedMlpWanted wanted);

/// One call of an Epilogue: `fused_matmul`, or `fused_map` if `a` and `b` are undefined.
struct FusedCall {
  const Epilogue& epilogue;
  Tensor a;
  Tensor b;
  std::span<const Operand> operands;
  /// For `a`, `b` and then each operand: whether its gradient is wanted.
  std::vector<bool> wanted;
};

struct FusedForward {
  std::vector<Tensor> results;
  /// What backward reads beside the call's tensors and the results: nothing, or one new tensor of
  /// the results' shape.
  std::vector<Tensor> kept;
};

/// For each result, whether `fused_backward` reads it. One that it does not read may be undefined.
TENFUSE_API std::vector<bool> backward_reads_results(const FusedCall& call);

/// Neither step is itself differentiable.
TENFUSE_API FusedForward fused_forward(const FusedCall& call);
/// `grads` has an entry for each result, undefined where there is none. The gradients are in the
/// order of `wanted`, and undefined too where no given result depends on the tensor.
TENFUSE_API std::vector<Tensor> fused_backward(const FusedCall& call, const FusedForward& forward,
                                               std::vector<Tensor> grads);

}  // namespace tenfuse::steps
