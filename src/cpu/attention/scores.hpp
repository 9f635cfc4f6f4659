#pragma once

#include <span>

#include "cpu/attention/block_gemm.hpp"
#include "cpu/attention/tiling.hpp"

namespace tenfuse::cpu {

/// Packs a tile's rows of `view` as the A of `kernel`.
void pack_tile(const MicroKernel& kernel, const View& view, const QueryTile& tile,
               const Matrix& target);

/// One thread's scores, a band at a time. Forward and backward both get theirs here, by the same
/// instructions: where scores are huge, one last bit of difference would overflow `exp`.
class Scores {
 public:
  Scores(const Tiling& tiling, Arena& arena);

  /// The kernel for which a tile's queries are to be packed.
  const MicroKernel& query_kernel() const { return query_kernel_; }

  /// Turns to a block of a plane's keys.
  void load_keys(int64_t plane, Interval keys);
  /// The block's rows of the keys or of the values, with zeros for those that are not `seen`: a
  /// weight of 0 does not stop a NaN. They last until the next call, or `load_keys`.
  Matrix seen_rows(const View& view);

  /// `queries` is the band's whole tile. The scores, which the caller may overwrite, are -inf where
  /// they are hidden and in the padding, and have yet to be multiplied by `scale()`.
  Matrix compute(const Band& band, const Matrix& queries);
  float scale() const;
  /// The band's extent, with the columns that vector loops and a GEMM's depth read past its keys.
  Extent padded(const Band& band) const;
  /// The derivative of the last band's `score_mod`, if that gives one.
  const Matrix& slopes() const { return slopes_; }

  /// Which of the band's weights dropout keeps. It lasts until the next `compute`.
  const Matrix& kept(const Band& band);

 private:
  void multiply_by_dots(const Matrix& queries, Extent extent) const;
  void run(const ScoreProgram& function, const Band& band, std::span<const Matrix> results) const;
  void hide_tails(const Band& band, const Matrix& scores) const;

  const Tiling& tiling_;
  const AttentionDesc& desc_;
  const MicroKernel& query_kernel_;
  const AttentionKernels& loops_;
  std::byte* key_room_;
  std::byte* seen_room_;
  Matrix products_;
  Matrix modified_;
  Matrix slopes_;
  Matrix mask_;

  int64_t plane_ = 0;
  Interval keys_;
  /// The block: as dense rows for dot products, or else transposed into panels.
  Matrix key_rows_;
  Panels key_panels_;
};

}  // namespace tenfuse::cpu
