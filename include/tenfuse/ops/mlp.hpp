#pragma once

// Two-layer blocks. Weights are [out, in], as for `linear`. Backward passes over the hidden matrix
// only inside its GEMMs. With `recompute`, nothing of the hidden size is kept for backward,
// which computes it again. Weights of a wider floating dtype than `x` are rounded to
// its dtype for the call, and stay the master weights, as in `nn::Linear`.

#include "tenfuse/ops/activation.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// `linear(linear(x, w1, b1, activation), w2, b2) + residual`. Either bias may be undefined.
TENFUSE_API Tensor mlp(const Tensor& x, const Tensor& w1, const Tensor& b1, const Tensor& w2,
                       const Tensor& b2, const ActivationFunction& activation,
                       const Tensor& residual = {}, bool recompute = false);

/// `linear(activation(linear(x, w_gate)) * linear(x, w_up), w_down) + residual`: SwiGLU, or GeGLU
/// with `Activation::Gelu`.
TENFUSE_API Tensor gated_mlp(const Tensor& x, const Tensor& w_gate, const Tensor& w_up,
                             const Tensor& w_down,
                             const ActivationFunction& activation = Activation::Silu,
                             const Tensor& residual = {}, bool recompute = false);

}  // namespace tenfuse
