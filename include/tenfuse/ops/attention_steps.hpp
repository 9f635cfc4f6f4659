#pragma once

// Attention without the tape, for another framework's autograd.

#include <array>
#include <variant>
#include <vector>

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

/// The output on the tape, for a derivative of higher order.
TENFUSE_API Tensor attention_recorded(const AttentionInputs& inputs);

/// The arguments of `fused_attention`. Dropout needs `options.dropout_seed`.
struct FusedAttentionInputs {
  Tensor query;
  Tensor key;
  Tensor value;
  ScoreMod score_mod{};
  std::variant<MaskMod, BlockMask> mask_mod{};
  FusedAttentionOptions options{};
};

struct FusedAttentionForward {
  AttentionSaved saved;
  /// Undefined unless it was asked for.
  Tensor lse;
};

TENFUSE_API FusedAttentionForward fused_attention_forward(const FusedAttentionInputs& inputs,
                                                          bool with_lse);

/// The gradients of the `leaves`: operands, and tensors that the `score_mod` reads, which require
/// gradients. Either of `grads` may be undefined, and so is the gradient of a leaf with no effect.
TENFUSE_API std::vector<Tensor> fused_attention_backward(const FusedAttentionInputs& inputs,
                                                         const AttentionSaved& saved,
                                                         const AttentionResult& grads,
                                                         const std::vector<Tensor>& leaves);

}  // namespace tenfuse
