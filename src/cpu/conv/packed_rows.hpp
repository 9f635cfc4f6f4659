#pragma once

#include "cpu/arena.hpp"
#include "cpu/conv/tiling.hpp"

namespace tenfuse::cpu {

/// The input rows under one task's windows: in float32, padded with zeros, and spread if the
/// kernels want that. A row is packed once as the windows move down past it.
class PackedRows {
 public:
  PackedRows(const ConvTiling& tiling, Arena& arena);

  /// All strips are of one block of outputs.
  void move_to(const Strip& strip);
  /// For the chunk from `output` on, counted within the block.
  TermLines terms(int64_t output) const;

 private:
  void start_block(const Region& region);
  void pack(int64_t row, float* slot) const;
  /// The block's channels in the strip's image, with a row for each pixel from there on.
  Matrix inputs_at(int64_t row, int64_t column) const;

  const ConvTiling& tiling_;
  /// The floats from one pixel, phase, channel of a group, slot and chunk to the next.
  int64_t pixel_step_, phase_step_, channel_step_, slot_step_, chunk_step_;
  float* lines_;
  /// The row that each slot holds, counted from the top of the padding.
  int64_t* slot_rows_;
  /// Those of a row of taps within a slot, and those of all the terms.
  int64_t* slot_offsets_;
  int64_t* offsets_;
  int32_t* first_channels_;
  Matrix widened_;

  Strip strip_ = {.image = -1};
  /// The input channels that the block reads.
  int64_t first_channel_ = 0, channels_ = 0;
};

}  // namespace tenfuse::cpu
