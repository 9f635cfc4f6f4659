#include "cpu/conv/packed_rows.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/kernels/kernels.hpp"

namespace tenfuse::cpu {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

}  // namespace

PackedRows::PackedRows(const ConvTiling& tiling, Arena& arena)
    : tiling_(tiling),
      slot_rows_(arena.take<int64_t>(tiling.row_taps)),
      slot_offsets_(arena.take<int64_t>(tiling.terms / tiling.row_taps)),
      offsets_(arena.take<int64_t>(tiling.terms)),
      first_channels_(arena.take<int32_t>(tiling.block_outputs)) {
  // A block may begin and end within a group.
  const int64_t groups = ceil_div(tiling.block_outputs - 1, tiling.group_outputs) + 1;
  const int64_t channels = groups * tiling.group_channels;
  if (tiling.spreads()) {
    pixel_step_ = kChunk;
    phase_step_ = tiling.line_pixels * pixel_step_;
    channel_step_ = tiling.phases * phase_step_;
    slot_step_ = tiling.group_channels * channel_step_;
    chunk_step_ = tiling.row_taps * slot_step_;
    lines_ = arena.take<float>(tiling.block_outputs / kChunk * chunk_step_);
    widened_ = arena.take_matrix(DType::Float32, {tiling.line_pixels, channels});
  } else {
    pixel_step_ = staggered_step(channels * kFloatBytes) / kFloatBytes;
    phase_step_ = tiling.line_pixels * pixel_step_;
    channel_step_ = 1;
    slot_step_ = tiling.phases * phase_step_;
    chunk_step_ = 0;
    lines_ = arena.take<float>(tiling.row_taps * slot_step_);
  }
}

void PackedRows::start_block(const Region& region) {
  const int64_t last = region.column + region.extent.columns - 1;
  const auto channel_of = [&](int64_t output) {
    return output / tiling_.group_outputs * tiling_.group_channels;
  };
  first_channel_ = channel_of(region.column);
  channels_ = channel_of(last) + tiling_.group_channels - first_channel_;
  int64_t member = region.column % tiling_.group_outputs, first = 0;
  for (int64_t i = 0; i < tiling_.block_outputs; ++i) {
    first_channels_[i] = static_cast<int32_t>(first);
    if (++member < tiling_.group_outputs || region.column + i >= last) continue;
    member = 0;
    first += tiling_.group_channels;
  }
  int64_t* offset = slot_offsets_;
  for (int64_t tap = 0; tap < tiling_.column_taps; ++tap) {
    const int64_t start =
        tap % tiling_.phases * phase_step_ + tap / tiling_.phases * tiling_.shift * pixel_step_;
    for (int64_t channel = 0; channel < tiling_.group_channels; ++channel) {
      *offset++ = start + channel * channel_step_;
    }
  }
}

void PackedRows::move_to(const Strip& strip) {
  if (strip_.image < 0) start_block(strip.region);
  if (strip.image != strip_.image || strip.region.row != strip_.region.row) {
    std::fill_n(slot_rows_, tiling_.row_taps, -1);
  }
  strip_ = strip;
  const auto [stride, dilation, before] = tiling_.rows;
  const int64_t top = strip.row * stride, row_terms = tiling_.terms / tiling_.row_taps;
  int64_t slot = top / dilation % tiling_.row_taps;
  for (int64_t tap = 0; tap < tiling_.row_taps; ++tap) {
    const int64_t row = top + tap * dilation, start = slot * slot_step_;
    if (slot_rows_[slot] != row) pack(row - before, lines_ + start);
    slot_rows_[slot] = row;
    std::transform(slot_offsets_, slot_offsets_ + row_terms, offsets_ + tap * row_terms,
                   [&](int64_t offset) { return start + offset; });
    if (++slot == tiling_.row_taps) slot = 0;
  }
}

TermLines PackedRows::terms(int64_t output) const {
  return {lines_ + output / kChunk * chunk_step_,
          {offsets_, offsets_ + tiling_.terms},
          pixel_step_,
          first_channels_ + output};
}

Matrix PackedRows::inputs_at(int64_t row, int64_t column) const {
  const View& images = tiling_.images;
  const Strides& strides = images.strides;
  const int64_t size = itemsize(images.dtype);
  const int64_t offset = strip_.image * strides[0] + row * strides[1] + column * strides[2] +
                         first_channel_ * strides[3];
  return {images.data() + offset * size, images.dtype, strides[2] * size, strides[3] * size};
}

void PackedRows::pack(int64_t row, float* slot) const {
  const Shape& shape = tiling_.images.shape;
  const ConvAxis& axis = tiling_.columns;
  const int64_t length = tiling_.line_pixels, width = row >= 0 && row < shape[1] ? shape[2] : 0;
  for (int64_t phase = 0; phase < tiling_.phases; ++phase) {
    const int64_t start = strip_.region.row * axis.stride + phase * axis.dilation - axis.before;
    const auto pixels_before = [&](int64_t column) {
      return std::min(ceil_div(std::max<int64_t>(column - start, 0), axis.stride), length);
    };
    const int64_t first = pixels_before(0), end = pixels_before(width);
    const Extent extent = {end - first, channels_};
    Matrix source = widened_;
    if (end > first) {
      source = inputs_at(row, start + first * axis.stride);
      source.row_step *= std::min(axis.stride, width);
    }
    float* line = slot + phase * phase_step_;
    if (!tiling_.spreads()) {
      const Matrix target = Matrix::dense(line, DType::Float32, pixel_step_);
      std::memset(line, 0, first * target.row_step);
      if (end > first) copy_block(source, target.at(first, 0), extent);
      std::memset(target.at(end, 0).data, 0, (length - end) * target.row_step);
      continue;
    }
    if (source.dtype != DType::Float32 || !source.has_dense_rows()) {
      copy_block(source, widened_, extent);
      source = widened_;
    }
    const int64_t outputs = round_up(strip_.region.extent.columns, kChunk);
    tiling_.kernels.spread(source, extent, first,
                           {line,
                            length,
                            channel_step_,
                            chunk_step_,
                            tiling_.group_channels,
                            {first_channels_, first_channels_ + outputs}});
  }
}

}  // namespace tenfuse::cpu
