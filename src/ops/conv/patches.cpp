#include "ops/conv/patches.hpp"

#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::windows {
namespace {

std::vector<Steps> cut(int64_t size, int64_t most) {
  std::vector<Steps> pieces;
  if (size == 0) return pieces;
  const int64_t each = ceil_div(size, ceil_div(size, std::clamp<int64_t>(most, 1, size)));
  for (int64_t first = 0; first < size; first += each)
    pieces.push_back({first, std::min(each, size - first)});
  return pieces;
}

/// The positions from the first tap of the first window to the last of the last.
Steps reach_of(const Slide& slide, const Steps& windows) {
  return {slide.position(windows.first, 0), (windows.count - 1) * slide.stride + slide.span()};
}

/// The positions of one tap in each window.
Steps positions_of(const Slide& slide, const Steps& windows, int64_t tap) {
  return {slide.position(windows.first, tap), windows.count, slide.stride};
}

/// Sets `target[:, i, j]` to `x[:, rows[i], columns[j]]` wherever that is not padding.
void copy_inside(const Tensor& target, const Tensor& x, const Steps& rows, const Steps& columns) {
  Tensor to = target;
  Tensor from = x;
  for (const auto& [axis, steps] : {std::pair{1, rows}, std::pair{2, columns}}) {
    const Steps kept = inside(steps, x.shape()[axis]);
    to = along(to, axis, kept);
    from = along(from, axis, {steps.first + kept.first * steps.step, kept.count, steps.step});
  }
  assign(to, from);
}

/// `band` holds just what the windows reach.
Tensor slide_over(const Tensor& band, const Geometry& geometry, const Shape& shape) {
  const Strides& strides = band.strides();
  const auto& [rows, columns, groups] = geometry;
  return {band.storage(),
          band.dtype(),
          shape,
          {strides[0], strides[1] * rows.stride, strides[2] * columns.stride,
           strides[1] * rows.dilation, strides[2] * columns.dilation, strides[3]},
          band.byte_offset()};
}

}  // namespace

Tensor Tile::of(const Tensor& y) const {
  return along(along(along(y, 0, images), 1, rows), 2, columns);
}

// On the CPU the patches are read back from the last-level cache. A GPU needs enough of them to
// fill it, and to hide its launches.
int64_t scratch_budget(Device device) { return int64_t{device.is_cpu() ? 8 : 128} << 20; }

Tensor scratch(const Shape& shape, const Tensor& like) {
  const int64_t size = shape.numel();
  const bool rounds = size <= scratch_budget(like.device()) / itemsize(like.dtype());
  const int64_t room = rounds ? static_cast<int64_t>(std::bit_ceil<uint64_t>(size)) : size;
  const Tensor block = empty({room}, {.dtype = like.dtype(), .device = like.device()});
  return {block.storage(), like.dtype(), shape, contiguous_strides(shape)};
}

std::vector<Tile> cut_into_tiles(int64_t images, const Geometry& geometry, int64_t pixels) {
  const int64_t height = geometry.rows.count;
  const int64_t width = geometry.columns.count;
  std::vector<Tile> tiles;
  for (const Steps& some_images : cut(images, pixels / width / height)) {
    for (const Steps& rows : cut(height, pixels / width)) {
      for (const Steps& columns : cut(width, pixels)) tiles.push_back({some_images, rows, columns});
    }
  }
  return tiles;
}

void assign_padded(const Tensor& target, const Tensor& source) {
  if (target.size() > source.size()) assign(target, 0);
  assign(along(target, -1, {0, source.shape()[-1]}), source);
}

Windowed band_of(const Tensor& x, const Geometry& geometry, const Tile& tile, int64_t channels) {
  Windowed band = {along(x, 0, tile.images), geometry};
  const auto narrow = [&](int64_t axis, Slide& slide, const Steps& windows) {
    const Steps reach = reach_of(slide, windows), kept = inside(reach, slide.size);
    const int64_t first = kept.count > 0 ? reach.first + kept.first : 0;
    band.images = along(band.images, axis, {first, kept.count});
    slide = {.size = kept.count,
             .count = windows.count,
             .taps = slide.taps,
             .stride = windows.count > 1 ? slide.stride : 1,
             .dilation = slide.taps > 1 ? slide.dilation : 1,
             .before = kept.count > 0 ? kept.first : 0};
  };
  narrow(1, band.geometry.rows, tile.rows);
  narrow(2, band.geometry.columns, tile.columns);
  const int64_t groups = geometry.groups;
  if (has_dense_channels(x) && x.shape()[3] == groups * channels) return band;
  const Shape& shape = band.images.shape();
  const Tensor copy = scratch({shape[0], shape[1], shape[2], groups, channels}, x);
  assign_padded(copy,
                reshape(band.images, {shape[0], shape[1], shape[2], groups, shape[3] / groups}));
  return {reshape(copy, {shape[0], shape[1], shape[2], groups * channels}), band.geometry};
}

Tensor windows_of(const Tensor& x, const Geometry& geometry, const Tile& tile) {
  const Tensor images = along(x, 0, tile.images);
  const int64_t channels = x.shape()[3];
  const Shape shape = {tile.images.count,  tile.rows.count,       tile.columns.count,
                       geometry.rows.taps, geometry.columns.taps, channels};
  const Steps rows = reach_of(geometry.rows, tile.rows);
  const Steps columns = reach_of(geometry.columns, tile.columns);
  const bool is_padded = inside(rows, x.shape()[1]).count < rows.count ||
                         inside(columns, x.shape()[2]).count < columns.count;
  const bool is_sparse = rows.count > tile.pixels_per_image() * geometry.taps() / columns.count;
  // Channels that lie apart are brought together once, rather than once for each tap.
  const bool transposes = channels > 1 && x.strides()[3] != 1 && geometry.taps() > 1 && !is_sparse;
  if (!is_padded && !transposes)
    return slide_over(along(along(images, 1, rows), 2, columns), geometry, shape);

  if (!is_sparse) {
    const Tensor band = scratch({tile.images.count, rows.count, columns.count, channels}, x);
    if (is_padded) assign(band, 0);
    copy_inside(band, images, rows, columns);
    return slide_over(band, geometry, shape);
  }
  const Tensor windows = scratch(shape, x);
  assign(windows, 0);
  for (int64_t i = 0; i < geometry.rows.taps; ++i) {
    for (int64_t j = 0; j < geometry.columns.taps; ++j) {
      copy_inside(select(select(windows, 4, j), 3, i), images,
                  positions_of(geometry.rows, tile.rows, i),
                  positions_of(geometry.columns, tile.columns, j));
    }
  }
  return windows;
}

}  // namespace tenfuse::windows
