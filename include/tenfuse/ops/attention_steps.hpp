#pragma once

// `scaled_dot_product_attention` without the tape, for another framework's autograd.

#include <array>

#include "tenfuse/ops/attention.hpp"

namespace tenfuse {

/// `query`, `key` and `value` have four axes, and one batch size; the last two have one number of
/// heads. `options.attn_mask` has four axes, or is undefined.
struct AttentionInputs {
  Tensor query;
  Tensor key;
  Tensor value;
  AttentionOptions options{};
  /// As in FusedAttentionOptions. It is needed if there is dropout.
  Tensor dropout_seed{};
};

struct AttentionSaved {
  /// Dense, with its first three axes in the order of the query's strides.
  Tensor output;
  /// [batch, heads, L, 2] in the `compute_type`: each query's largest score, and the sum of
  /// `exp(score - largest)`.
  Tensor statistics;
};

/// The `statistics` are left undefined unless `for_backward`.
TENFUSE_API AttentionSaved attention_forward(const AttentionInputs& inputs, bool for_backward);

/// The `wanted` gradients of the query, the key, the value and the mask. The first three are laid
/// out by their operands as the output is by the query; the last is contiguous.
TENFUSE_API std::array<Tensor, 4> attention_backward(const AttentionInputs& inputs,
                                                     const AttentionSaved& saved,
                                                     const Tensor& grad,
                                                     std::array<bool, 4> wanted);

}  // namespace tenfuse
