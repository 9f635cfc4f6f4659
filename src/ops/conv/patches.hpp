#pragma once

// Cuts a convolution into tiles whose patches fit in bounded memory. Images here are [N, H, W, C].

#include <algorithm>
#include <vector>

#include "ops/nn/windows.hpp"

namespace tenfuse::windows {

struct Geometry {
  Slide rows;
  Slide columns;
  int64_t groups = 1;

  int64_t taps() const { return rows.taps * columns.taps; }
};

/// Pixels of a result that follow one another: whole images, whole rows, or part of a row.
struct Tile {
  Steps images;
  Steps rows;
  Steps columns;

  int64_t pixels_per_image() const { return rows.count * columns.count; }
  /// Its part of a tensor that is shaped as the result.
  Tensor of(const Tensor& y) const;
};

/// The scratch memory to aim at. It does not depend on the thread count, as sums over tiles need.
int64_t scratch_budget(Device device);

/// Contiguous memory with the dtype and device of `like`. It comes in few sizes, so that the
/// allocator's cache keeps one block for all layers, rather than one for each.
Tensor scratch(const Shape& shape, const Tensor& like);

/// About equal tiles of at most `pixels`, or of one, that cover the result.
std::vector<Tile> cut_into_tiles(int64_t images, const Geometry& geometry, int64_t pixels);

inline bool has_dense_channels(const Tensor& x) { return x.shape()[3] == 1 || x.strides()[3] == 1; }

/// Images, and how windows slide over them.
struct Windowed {
  Tensor images;
  Geometry geometry;
};

/// What the tile's windows reach of `x`, with dense channels, and with zeros that fill each group
/// up to `channels`: a copy, unless `x` has those.
Windowed band_of(const Tensor& x, const Geometry& geometry, const Tile& tile, int64_t channels);

/// Tiles of at most `pixels`, and small enough for the copy that `band_of` may make.
std::vector<Tile> cut_into_bands(const Tensor& x, const Geometry& geometry, int64_t channels,
                                 int64_t pixels);

/// How many pixels of `y` a tile may have, if it is to be copied.
inline int64_t pixels_to_copy(const Tensor& y) {
  return scratch_budget(y.device()) / (std::max<int64_t>(y.shape()[3], 1) * itemsize(y.dtype()));
}

/// `target` is as `source`, but may go on along the last axis, where it gets zeros.
void assign_padded(const Tensor& target, const Tensor& source);

/// The tile's windows, as [images, rows, columns, row taps, column taps, C]. This is a view of `x`,
/// or of a copy that is no larger than the windows would be one after another.
Tensor windows_of(const Tensor& x, const Geometry& geometry, const Tile& tile);

}  // namespace tenfuse::windows
