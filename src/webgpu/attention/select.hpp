#pragma once

// How one of attention's kernels is tiled: a pure function of the problem and the hardware.

#include <cstdint>

#include "webgpu/hardware.hpp"

namespace tenfuse::webgpu {

/// The columns of scores that a workgroup takes at a time.
inline constexpr int64_t kBlockColumns = 64;

/// A kernel's matrix of scores, as attention_tile.wgsl sees it.
struct AttentionProblem {
  /// Whether the rows are keys, and the columns queries.
  bool by_key = false;
  int64_t rows = 0;
  int64_t columns = 0;
  /// In a group.
  int64_t heads = 1;
  /// How many results it sums, and the width of the widest.
  int results = 1;
  int64_t width = 0;
};

struct AttentionKernel {
  int64_t tile_rows = 0;
  /// A thread's quads of rows, and of each result's width.
  int64_t row_quads = 1;
  int64_t sum_quads = 1;
  /// The heads that a workgroup serves: one, or all of a group.
  int64_t heads = 1;
  /// The columns that it walks. With several chunks, their results are merged afterwards.
  int64_t chunk = 0;
  bool unrolled = false;

  int64_t threads() const { return 4 * tile_rows / row_quads; }
  /// The width that a workgroup sums.
  int64_t part_width() const { return 64 * sum_quads; }
};

AttentionKernel select_attention(const AttentionProblem& problem, const Hardware& hardware);

}  // namespace tenfuse::webgpu
