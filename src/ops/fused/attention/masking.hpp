#pragma once

// Which keys each query sees.

#include <optional>

#include "ops/fused/attention/score_function.hpp"

namespace tenfuse::attention {

/// The conjunction of a function, the causal limit and the sequences' ranges, as in AttentionDesc.
struct Masking {
  std::optional<ScoreFunction> function{};
  bool causal = false;
  /// Each is [batch or 1, 1, 1, 1], or undefined.
  Tensor kv_start{};
  Tensor kv_length{};
  Tensor q_offset{};
  /// What `classify` finds: uint8 [b, h, query blocks, key blocks] and bool [b, h, 1, keys], whose
  /// axes may broadcast.
  Tensor blocks{};
  Tensor seen{};

  /// All of it as one function, unless every key is visible.
  std::optional<ScoreFunction> visibility() const;
  /// `seen` for each of `groups` runs of heads.
  Tensor seen_by(int64_t groups) const;
};

/// Fills in `blocks` and `seen`, if there is a function. They hold for any range of keys.
void classify(Grid& grid, Masking& masking);

/// Has the device raise IndexOutOfRange if `is_bad` holds at a position that `masking` leaves.
void check_reads(Grid& grid, const ScoreFunction& is_bad, const Masking& masking);
/// Has the device raise IndexOutOfRange for a range that is not within the keys.
void check_ranges(Grid& grid, const Masking& masking);

}  // namespace tenfuse::attention
