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

/// How many positions lie from one tap of the first window to that of the last.
int64_t extent_of(const Slide& slide, const Steps& windows) {
  return (windows.count - 1) * slide.stride + 1;
}

/// Whether no two taps of these windows reach the same run of positions.
bool has_taps_apart(const Slide& slide, const Steps& windows) {
  return slide.taps > 1 && slide.dilation > extent_of(slide, windows);
}

/// The same windows, over an axis from which the gaps between their taps are cut.
Slide without_gaps(const Slide& slide, const Steps& windows) {
  const int64_t dilation = std::min(slide.dilation, extent_of(slide, windows));
  return {.size = extent_of(slide, windows) + (slide.taps - 1) * dilation,
          .count = windows.count,
          .taps = slide.taps,
          .stride = windows.count > 1 ? slide.stride : 1,
          .dilation = dilation};
}

/// The pixels of a copy of what a tile reaches: as it lies, or with no gaps between the taps.
double band_pixels(const Geometry& geometry, const Tile& tile, bool closes_gaps) {
  const auto length = [&](const Slide& slide, const Steps& windows) {
    return static_cast<double>(closes_gaps ? without_gaps(slide, windows).size
                                           : std::min(reach_of(slide, windows).count, slide.size));
  };
  return static_cast<double>(tile.images.count) * length(geometry.rows, tile.rows) *
         length(geometry.columns, tile.columns);
}

/// Twice the budget leaves room for what neighbouring tiles share. A few windows always fit.
double most_band_pixels(const Tensor& x, const Geometry& geometry, int64_t channels) {
  const int64_t bytes = std::max<int64_t>(geometry.groups * channels, 1) * itemsize(x.dtype());
  return static_cast<double>(std::max(2 * scratch_budget(x.device()) / bytes, 4 * geometry.taps()));
}

bool is_read_in_place(const Tensor& x, const Geometry& geometry, int64_t channels) {
  return has_dense_channels(x) && x.shape()[3] == geometry.groups * channels;
}

/// [N, H, W, groups, channels of a group].
Tensor in_groups(const Tensor& x, int64_t groups) {
  const Shape& shape = x.shape();
  return reshape(x, {shape[0], shape[1], shape[2], groups, shape[3] / groups});
}

/// A copy for a dilation so large that most of the tile's reach lies between its taps.
Windowed band_without_gaps(const Tensor& x, const Geometry& geometry, const Tile& tile,
                           int64_t channels) {
  const auto runs = [](const Slide& slide, const Steps& windows) {
    if (!has_taps_apart(slide, windows)) return std::vector{reach_of(slide, windows)};
    std::vector<Steps> each;
    for (int64_t tap = 0; tap < slide.taps; ++tap)
      each.push_back({slide.position(windows.first, tap), extent_of(slide, windows)});
    return each;
  };
  const Geometry closed = {without_gaps(geometry.rows, tile.rows),
                           without_gaps(geometry.columns, tile.columns), geometry.groups};
  const Tensor copy = scratch(
      {tile.images.count, closed.rows.size, closed.columns.size, geometry.groups * channels}, x);
  assign(copy, 0);
  const Tensor source = in_groups(along(x, 0, tile.images), geometry.groups);
  const Tensor target = along(in_groups(copy, geometry.groups), 4, {0, source.shape()[4]});
  int64_t top = 0;
  for (const Steps& rows : runs(geometry.rows, tile.rows)) {
    int64_t left = 0;
    for (const Steps& columns : runs(geometry.columns, tile.columns)) {
      copy_inside(along(along(target, 1, {top, rows.count}), 2, {left, columns.count}), source,
                  rows, columns);
      left += columns.count;
    }
    top += rows.count;
  }
  return {copy, closed};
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

std::vector<Tile> cut_into_bands(const Tensor& x, const Geometry& geometry, int64_t channels,
                                 int64_t pixels) {
  if (is_read_in_place(x, geometry, channels))
    return cut_into_tiles(x.shape()[0], geometry, pixels);
  const int64_t bytes =
      x.shape().range(0, 3).numel() * geometry.groups * channels * itemsize(x.dtype());
  const int64_t all = x.shape()[0] * geometry.rows.count * geometry.columns.count;
  for (pixels = std::min(pixels, all / (bytes / scratch_budget(x.device()) + 1));; pixels /= 2) {
    std::vector<Tile> tiles = cut_into_tiles(x.shape()[0], geometry, pixels);
    if (pixels <= 1 ||
        std::min(band_pixels(geometry, tiles[0], false), band_pixels(geometry, tiles[0], true)) <=
            most_band_pixels(x, geometry, channels)) {
      return tiles;
    }
  }
}

Windowed band_of(const Tensor& x, const Geometry& geometry, const Tile& tile, int64_t channels) {
  const bool in_place = is_read_in_place(x, geometry, channels);
  if (!in_place &&
      band_pixels(geometry, tile, false) >
          std::max(most_band_pixels(x, geometry, channels), band_pixels(geometry, tile, true)))
    return band_without_gaps(x, geometry, tile, channels);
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
  if (in_place) return band;
  const Shape& shape = band.images.shape();
  const Tensor copy = scratch({shape[0], shape[1], shape[2], groups, channels}, x);
  assign_padded(copy, in_groups(band.images, groups));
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
