#pragma once

// The forward steps of `ops/layer_steps.hpp`, for callers that may need nothing kept.

#include "tenfuse/ops/layer_steps.hpp"

namespace tenfuse::steps {

MlpForward mlp_forward(const Tensor& x, const Tensor& w1, const Tensor& b1, const Tensor& w2,
                       const Tensor& b2, Activation activation, const Tensor& residual, bool keep);

GatedMlpForward gated_mlp_forward(const Tensor& x, const Tensor& w_gate, const Tensor& w_up,
                                  const Tensor& w_down, Activation activation,
                                  const Tensor& residual, bool keep);

}  // namespace tenfuse::steps
