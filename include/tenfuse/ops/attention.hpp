#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "tenfuse/expr.hpp"
#include "tenfuse/ops/random.hpp"

namespace tenfuse {

namespace detail {
struct BlockMaskState;
}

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
/// one floating dtype, whose leading axes broadcast. The scores are never stored. A query with
/// every key masked gives zeros, and zero gradients. Throws ShapeMismatch, BroadcastIncompatible
/// and DTypeMismatch.
TENFUSE_API Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key,
                                                const Tensor& value,
                                                const AttentionOptions& options = {},
                                                const Generator& generator = default_generator());

/// The new score, from the scaled one and its four int64 indices.
using ScoreMod = std::function<Expr(const Expr& score, const Expr& batch, const Expr& head,
                                    const Expr& q_index, const Expr& kv_index)>;
/// A bool: whether the query may attend to the key.
using MaskMod = std::function<Expr(const Expr& batch, const Expr& head, const Expr& q_index,
                                   const Expr& kv_index)>;

/// An element of `tensor`, inside a ScoreMod or a MaskMod. There is one integer index for each
/// axis, and a negative one counts from the end. One that is out of range at an unmasked position
/// throws IndexOutOfRange: on a GPU, at the next read of a result at the latest.
TENFUSE_API Expr at(const Tensor& tensor, const std::vector<Expr>& indices);

/// A MaskMod whose empty and full blocks have been found: see `create_block_mask`.
class TENFUSE_API BlockMask {
 public:
  explicit BlockMask(std::shared_ptr<const detail::BlockMaskState> state)
      : state_(std::move(state)) {}

  /// [batch, heads, queries, keys], with 1 for an axis that broadcasts.
  const Shape& shape() const;
  Device device() const;

  /// For the library's own layers.
  const detail::BlockMaskState& state() const { return *state_; }

 private:
  std::shared_ptr<const detail::BlockMaskState> state_;
};

/// Evaluates `mask_mod` once, for any number of calls of `fused_attention` with these sizes. An
/// absent `batch` or `heads` broadcasts. Using the result after a tensor that the function reads
/// has changed throws InvalidArgument.
TENFUSE_API BlockMask create_block_mask(const MaskMod& mask_mod, std::optional<int64_t> batch,
                                        std::optional<int64_t> heads, int64_t q_length,
                                        int64_t kv_length, Device device = {});

struct FusedAttentionOptions {
  /// These three are as in AttentionOptions.
  std::optional<double> scale{};
  bool enable_gqa = false;
  double dropout_p = 0;
  /// Each is an int64 or int32 tensor on the device, with one value for each sequence or for all.
  /// Only the `kv_length` keys from `kv_start` on are read, and a range beyond the keys throws
  /// IndexOutOfRange. `q_offset` is added to `q_index`.
  Tensor kv_start{};
  Tensor kv_length{};
  Tensor q_offset{};
  /// Two int64 on the device, the key and the first counter of dropout's `random_uniform`. They
  /// stand in for the generator.
  Tensor dropout_seed{};
};

/// Attention over [batch, heads, L, E], [batch, heads, S, E] and [batch, heads, S, V], with each
/// score passed through `score_mod`, and only the keys that `mask_mod` allows. Either may be empty.
/// Tensors that `score_mod` reads with `at` get gradients. The rest is as for
/// `scaled_dot_product_attention`.
TENFUSE_API Tensor fused_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                   const ScoreMod& score_mod = {},
                                   const std::variant<MaskMod, BlockMask>& mask_mod = {},
                                   const FusedAttentionOptions& options = {},
                                   const Generator& generator = default_generator());

/// What `fused_attention_with_lse` gives. Both are differentiable.
struct AttentionResult {
  Tensor output;
  /// [batch, heads, L] in the `compute_type`: the natural log of each query's sum of `exp(score)`.
  Tensor lse;
};

/// `fused_attention`, and the log-sum-exp of its scores.
TENFUSE_API AttentionResult fused_attention_with_lse(
    const Tensor& query, const Tensor& key, const Tensor& value, const ScoreMod& score_mod = {},
    const std::variant<MaskMod, BlockMask>& mask_mod = {},
    const FusedAttentionOptions& options = {}, const Generator& generator = default_generator());

}  // namespace tenfuse
