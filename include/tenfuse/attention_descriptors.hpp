#pragma once

// What the ops layer asks of a backend's attention kernels. `descriptors.hpp` says what every
// descriptor promises.

#include <optional>

#include "tenfuse/descriptors.hpp"

namespace tenfuse {

/// A program that runs once per score. Its views are [batch, heads, queries, keys], broadcast by
/// zero strides, and no output is reduced.
struct ScoreProgram {
  Program program;
  std::span<const View> inputs{};
  std::span<const Scalar> scalars{};
};

/// How many queries, and how many keys, a block of `AttentionDesc::blocks` has.
inline constexpr int kAttentionBlock = 128;

/// What a mask leaves of a block.
enum class BlockClass : uint8_t { Empty, Partial, Full };

/// `output = softmax(score_mod(scale * query @ keyᵀ)) @ value` over the visible keys.
///
/// `query` is [batch, heads, queries, width], `key` [batch, groups, keys, width], `value`
/// [batch, groups, keys, value width] and `output` [batch, heads, queries, value width], of one
/// floating dtype. No size is 0 or above 2^30. Head h reads group h / (heads / groups). The last
/// stride of every output, here and in backward, is 1.
///
/// A key is visible to a query if it is in the sequence's range, and `causal` and `mask_mod` both
/// allow it. A score that is not visible has no effect, even if it is NaN. Nor has a key or value
/// that is out of the range, beyond the last query's causal limit, or not `seen`.
struct AttentionDesc {
  /// For errors: a literal.
  const char* op = "attention";
  View query{};
  View key{};
  View value{};
  /// Positive and finite, unless there is a `score_mod`.
  double scale = 1;

  /// Its accumulator is the scaled score, and output 0 the new one, which may be -inf. In backward,
  /// output 1 is the derivative of the new score by the old. All three are float32.
  std::optional<ScoreProgram> score_mod{};
  /// Its output, a bool, is true where the key is visible. It has no accumulator.
  std::optional<ScoreProgram> mask_mod{};
  /// Dropout. Its output, a bool, is true where the weight is kept and multiplied by `keep_scale`.
  /// It has no accumulator.
  std::optional<ScoreProgram> keep{};
  double keep_scale = 1;

  /// Key j is visible to query i only if j <= i + q_offset.
  bool causal = false;
  /// Each is int32 or int64 [batch], or has no storage. A sequence's range is `kv_length` keys (by
  /// default, the rest) from `kv_start` (by default 0), and its blocks of keys count from there. A
  /// range that is not within the keys is clipped, and raises IndexOutOfRange as an
  /// IndexSelectDesc does. `q_offset` (by default 0, and of any sign) concerns only `causal`.
  View kv_start{};
  View kv_length{};
  View q_offset{};

  /// The `BlockClass` of `mask_mod` alone for each block, as uint8
  /// [batch, heads, query blocks, key blocks]. With no storage, all are Partial. It has none
  /// without a `mask_mod`, or with a `kv_start`.
  View blocks{};
  /// Bool [batch, groups, keys]: whether some query of the group may see the key. It has storage
  /// exactly if there is a `mask_mod`. Only a Partial or Empty block has a key that is not seen.
  View seen{};

  /// A query with no visible key, or only scores of -inf, gets zeros.
  View output{};
  /// Contiguous float32 [batch, heads, queries, 2], or has no storage: each query's largest score
  /// `m`, and the sum of `exp(score - m)`. They are -inf and 0 where the output is those zeros.
  View statistics{};
};

/// The gradients of an AttentionDesc's query, key and value, summed in a fixed order.
///
/// With `p` the softmax and `d = sum(grad * output) - grad_lse` for each query, a visible score's
/// gradient is `p * (grad @ valueᵀ - d)`; dropout multiplies `grad @ valueᵀ` there.
struct AttentionBackwardDesc {
  /// Its `output` and `statistics` are read.
  AttentionDesc forward{};
  /// Like `output`, with any strides.
  View grad{};
  /// The gradient of `m + log(sum)`: float32 [batch, heads, queries], or has no storage.
  View grad_lse{};
  /// Each has its operand's shape and dtype, and is written whole, or has no storage.
  View d_query{};
  View d_key{};
  View d_value{};
};

}  // namespace tenfuse
