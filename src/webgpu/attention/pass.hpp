#pragma once

#include "tenfuse/attention_descriptors.hpp"
#include "webgpu/runner.hpp"

namespace tenfuse::webgpu {

/// A view of [batch, heads or groups, rows, columns], or of only the first three, as
/// [batch, groups, heads of a group, rows, columns]. One with no storage stays so.
View grouped(const View& view, const AttentionDesc& desc);

/// One of the two sides of attention_tile.wgsl. A kernel computes its products if `rows` has
/// storage, and sums its columns if `result` has.
struct Side {
  View rows{};
  View columns{};
  View result{};
};

/// One walk over all the scores: forward, dQ, or dK with dV. Its views are `grouped`.
struct Pass {
  const AttentionDesc& desc;
  /// What attention_ranges.wgsl wrote, or no storage.
  View ranges{};
  /// Whether the rows of the sides are keys, and their columns queries.
  bool by_key = false;
  Side qk{};
  Side pv{};
  /// Forward may write these.
  View statistics{};
  /// Backward reads these, from attention_summary.wgsl.
  View summaries{};
};

/// Throws NotImplemented if a tile needs more bindings than the adapter has, or larger ones.
void run(Runner& runner, const Pass& pass);

}  // namespace tenfuse::webgpu
