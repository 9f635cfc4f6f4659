#pragma once

// Linear layers with a weight for each group of rows. On a GPU each GEMM is one launch, whatever
// the number of groups, and nothing waits for the host.

#include "tenfuse/ops/activation.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// `linear(x[rows of e], weight[e], bias[e], activation)` for each group e.
///
/// `x` is [rows, K], `weight` [E, N, K] and `bias` [E, N]. `offsets`, int32 or int64 [E] on their
/// device, has the row where each group ends. Rows past the last end give zeros. Offsets that fall,
/// or pass the rows, throw IndexOutOfRange: on a GPU, at the next read.
TENFUSE_API Tensor grouped_linear(const Tensor& x, const Tensor& weight, const Tensor& offsets,
                                  const Tensor& bias = {},
                                  const ActivationFunction& activation = {});

/// A mixture of experts: for each row of `x`, the sum of its experts' `gated_mlp`, each times its
/// weight, in a fixed order.
///
/// `x` is [..., D]; `w_gate` and `w_up` are [E, H, D] and `w_down` [E, N, H], and are rounded to
/// the dtype of `x` if that is narrower. `expert_ids` and `expert_weights` are [..., top_k]. An id
/// outside [0, E) throws IndexOutOfRange: on a GPU, at the next read.
TENFUSE_API Tensor moe(const Tensor& x, const Tensor& w_gate, const Tensor& w_up,
                       const Tensor& w_down, const Tensor& expert_ids, const Tensor& expert_weights,
                       const ActivationFunction& activation = Activation::Silu);

}  // namespace tenfuse
