#pragma once

#include <optional>

#include "tenfuse/ops/random.hpp"

namespace tenfuse {

struct AttentionOptions {
  /// Broadcasts to [..., L, S]. A bool one is true where a query may attend; a floating one is
  /// added to the scores, and may have a gradient.
  Tensor attn_mask{};
  /// The chance that a weight is dropped, as by `dropout`.
  double dropout_p = 0;
  /// Query `i` attends to keys 0 to `i` only. It may be combined with a mask.
  bool is_causal = false;
  /// Defaults to 1 / sqrt(E).
  std::optional<double> scale{};
  /// Lets keys and values have fewer heads (axis -3) than the queries. Each then serves a run of
  /// neighbouring query heads, and is not copied.
  bool enable_gqa = false;
};

/// `softmax(query @ keyᵀ * scale + mask) @ value`, for [..., L, E], [..., S, E] and [..., S, V] of
/// one floating dtype, whose leading axes broadcast. A query with every key masked gives zeros, and
/// zero gradients. Throws ShapeMismatch, BroadcastIncompatible and DTypeMismatch.
TENFUSE_API Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key,
                                                const Tensor& value,
                                                const AttentionOptions& options = {},
                                                const Generator& generator = default_generator());

}  // namespace tenfuse
