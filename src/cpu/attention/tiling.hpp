#pragma once

// How attention is cut into tiles of queries and blocks of keys, and which micro-kernels multiply
// them. All of it follows from the descriptor and the hardware, and none from the thread count.

#include <vector>

#include "cpu/kernels/micro_kernel.hpp"
#include "cpu/matrix.hpp"
#include "tenfuse/attention_descriptors.hpp"

namespace tenfuse::cpu {

/// The integers from `begin`, and below `end`.
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

/// Up to `kAttentionBlock` rows of scores: the same queries of one head, or of several in a group.
/// Rows go head by head.
struct QueryTile {
  int64_t batch = 0;
  int64_t group = 0;
  Interval heads{};
  Interval queries{};

  int64_t rows() const { return heads.size() * queries.size(); }

  /// Calls `visit(head, first_row)`.
  template <class Visit>
  void for_each_head(const Visit& visit) const {
    for (int64_t head = heads.begin; head < heads.end; ++head)
      visit(head, (head - heads.begin) * queries.size());
  }
};

/// The scores that are computed together: rows of a tile, against the first keys of a block.
struct Band {
  QueryTile tile{};
  /// Within the whole tile.
  int64_t first_row = 0;
  Interval keys{};
  /// Whether `mask_mod` may hide any of them.
  bool is_partial = false;

  Extent extent() const { return {tile.rows(), keys.size()}; }
};

/// The last two axes of a view, from `row` on.
Matrix matrix_at(const View& view, int64_t batch, int64_t head, int64_t row);

/// A plane is one group of one sequence: all the queries that read the same keys.
class Tiling {
 public:
  /// Throws IndexOutOfRange for a range that is not within the keys.
  explicit Tiling(const AttentionDesc& attention);

  int64_t planes() const { return std::ssize(sequences_) * groups; }
  /// In a plane. Tiles of the same queries are neighbours.
  int64_t tiles() const { return query_tiles * head_tiles; }
  QueryTile tile(int64_t plane, int64_t index) const;

  /// The blocks of keys that some query of the plane may see, by the range and causality alone.
  int64_t blocks(int64_t plane) const;
  int64_t most_blocks() const;
  Interval keys(int64_t plane, int64_t block) const;
  /// All of those blocks' keys.
  Interval keys(int64_t plane) const { return sequences_[plane / groups].keys; }

  /// The first key that causality hides from `query`. It may be out of the range, on either side.
  int64_t causal_end(int64_t batch, int64_t query) const {
    return desc.causal ? query + sequences_[batch].q_offset + 1 : desc.key.shape[2];
  }

  /// Calls `visit(band)` for all that causality and the mask leave of a tile against a block. A
  /// block that the diagonal crosses is taken in steps, which leave out most of its hidden half.
  template <class Visit>
  void for_each_band(const QueryTile& tile, int64_t block, Interval keys,
                     const Visit& visit) const {
    const BlockClass kind = class_of(tile, block);
    if (kind == BlockClass::Empty) return;
    const bool steps =
        tile.heads.size() == 1 && causal_end(tile.batch, tile.queries.begin) < keys.end;
    const int64_t height = steps ? kDiagonalRows : kAttentionBlock;
    for (int64_t first = tile.queries.begin; first < tile.queries.end; first += height) {
      Band band = {tile, first - tile.queries.begin, keys, kind == BlockClass::Partial};
      band.tile.queries = {first, std::min(first + height, tile.queries.end)};
      band.keys.end = std::min(keys.end, causal_end(tile.batch, band.tile.queries.end - 1));
      if (band.keys.size() > 0) visit(band);
    }
  }

  /// A rough cost of forward, on one core.
  double cycles() const;

  const AttentionDesc& desc;
  const int64_t groups, group_heads, queries, width, value_width;
  /// The most heads and rows in a tile, and how many tiles that takes each way.
  const int64_t tile_heads, tile_rows, head_tiles, query_tiles;
  /// Whether a query must be summed as it would be among any number of others.
  const bool is_batch_invariant;
  /// So few queries read a key that packing it would cost more than its GEMMs.
  const bool has_few_rows;
  const bool is_gemv;
  const MicroKernel& kernel;

 private:
  /// A multiple of every micro-kernel's granule, in rows and in depth.
  static constexpr int64_t kDiagonalRows = 32;

  struct Sequence {
    Interval keys;
    int64_t q_offset;
  };

  BlockClass class_of(const QueryTile& tile, int64_t block) const;

  std::vector<Sequence> sequences_;
};

}  // namespace tenfuse::cpu
