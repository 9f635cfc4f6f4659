// The gradient of a convolution's images, as convolutions of the gradient of its sums.

#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"
#include "ops/conv/patches.hpp"
#include "ops/conv/routes.hpp"
#include "ops/core/launch.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::windows {
namespace {

/// The elements of an input axis that are equal modulo the stride meet the same taps. Their
/// gradient is a convolution of the result's gradient with those taps, last first, and a stride of
/// 1, so no multiplication is spent on the zeros that a stride would put between the gradients.
struct Phase {
  Steps elements;
  Steps taps;
  Slide slide;
};

std::vector<Phase> phases_of(const Slide& slide) {
  const int64_t common = std::gcd(slide.stride, slide.dilation);
  const int64_t period = slide.stride / common;
  std::vector<Phase> phases;
  for (int64_t tap = 0; tap < std::min(period, slide.taps); ++tap) {
    const int64_t first = (slide.position(0, tap) % slide.stride + slide.stride) % slide.stride;
    if (first >= slide.size) continue;
    const int64_t count = ceil_div(slide.size - first, slide.stride);
    const int64_t taps = ceil_div(slide.taps - tap, period);
    const int64_t last_tap = tap + (taps - 1) * period;
    phases.push_back({{first, count, slide.stride},
                      {tap, taps, period},
                      {.size = slide.count,
                       .count = count,
                       .taps = taps,
                       .dilation = slide.dilation / common,
                       .before = (slide.position(0, last_tap) - first) / slide.stride}});
  }
  return phases;
}

Tensor reversed(const Tensor& x, int64_t axis, const Steps& steps) {
  return slice(along(x, axis, steps), axis, {}, {}, -1);
}

/// If the stride divides the taps, all phases have as many, and can share their windows: window
/// `j` gives the padded axis its elements from `j * stride` on.
Slide shared_windows(const Slide& slide) {
  const int64_t first = slide.before / slide.stride, taps = slide.taps / slide.stride;
  return {.size = slide.count,
          .count = (slide.size - 1 + slide.before) / slide.stride - first + 1,
          .taps = taps,
          .before = taps - 1 - first};
}

/// The windows at the edges are partly wasted, which a GPU makes up for with fewer launches.
bool joins_phases(Device device, const Geometry& geometry) {
  const auto divides = [](const Slide& slide) {
    return slide.taps % slide.stride == 0 && slide.dilation == 1;
  };
  const auto work = [](const Slide& slide) {
    return static_cast<double>(shared_windows(slide).count * slide.stride) /
           static_cast<double>(slide.size);
  };
  return divides(geometry.rows) && divides(geometry.columns) &&
         work(geometry.rows) * work(geometry.columns) <= (device.is_cpu() ? 1.15 : 2);
}

/// Neighbouring phases with `count` elements each, which lie `step` apart from `offset` in the
/// results of shared windows.
struct PhaseRun {
  int64_t first, phases, count, offset, step;
};

std::vector<PhaseRun> runs_of(const Slide& slide, int64_t window_step, int64_t phase_step) {
  std::vector<PhaseRun> runs;
  for (int64_t first = 0; first < std::min(slide.stride, slide.size); ++first) {
    const int64_t padded = first + slide.before % slide.stride;
    const int64_t offset = padded / slide.stride * window_step + padded % slide.stride * phase_step;
    const int64_t count = ceil_div(slide.size - first, slide.stride);
    if (!runs.empty() && runs.back().count == count) {
      PhaseRun& run = runs.back();
      if (run.phases == 1) run.step = offset - run.offset;
      if (offset == run.offset + run.phases * run.step) {
        ++run.phases;
        continue;
      }
    }
    runs.push_back({first, 1, count, offset, 0});
  }
  return runs;
}

/// Tiles of `result` that scratch memory holds.
std::vector<Tile> tiles_of(const Tensor& result) {
  const Shape& shape = result.shape();
  return cut_into_tiles(shape[0], {{.count = shape[1]}, {.count = shape[2]}},
                        pixels_to_copy(result));
}

/// The same windows, over a part of the axis.
Slide over(Slide slide, const Steps& elements) {
  slide.size = elements.count;
  slide.before += elements.first;
  return slide;
}

/// Some of the windows, which have a stride of 1.
Slide some_of(Slide slide, const Steps& windows) {
  slide.count = windows.count;
  slide.before -= windows.first;
  return slide;
}

/// Copies the results of shared windows, whose channels are those of every phase, to their places.
void interleave(const Tensor& target, const Tensor& joined, const Geometry& geometry) {
  const Slide &rows = geometry.rows, &columns = geometry.columns;
  const int64_t channels = target.shape()[3] / geometry.groups;
  const int64_t phases = rows.stride * columns.stride;
  const Strides &from = joined.strides(), &to = target.strides();
  for (const PhaseRun& row : runs_of(rows, from[1], columns.stride * channels)) {
    for (const PhaseRun& column : runs_of(columns, from[2], channels)) {
      const auto view = [&](const Tensor& whole, int64_t offset, const Strides& strides) {
        return Tensor(whole.storage(), whole.dtype(),
                      {target.shape()[0], row.count, row.phases, column.count, column.phases,
                       geometry.groups, channels},
                      strides, whole.byte_offset() + offset * itemsize(whole.dtype()));
      };
      assign(view(target, row.first * to[1] + column.first * to[2],
                  {to[0], rows.stride * to[1], to[1], columns.stride * to[2], to[2], channels, 1}),
             view(joined, row.offset + column.offset,
                  {from[0], from[1], row.step, from[2], column.step, phases * channels, 1}));
    }
  }
}

/// One convolution, whose outputs are the channels of every phase, and a copy that interleaves
/// them. Of the terms, `finish` may have only a bias, of [C].
void joined_phases_into(const std::vector<Tensor>& outputs, const Tensor& grad,
                        const Tensor& filters, const Geometry& geometry, Finish finish) {
  const Slide &rows = geometry.rows, &columns = geometry.columns;
  const int64_t row_taps = rows.taps / rows.stride, column_taps = columns.taps / columns.stride;
  const int64_t groups = geometry.groups, members = filters.shape()[1];
  const int64_t channels = filters.shape()[4], phases = rows.stride * columns.stride;
  Tensor taps = reshape(
      filters, {groups, members, row_taps, rows.stride, column_taps, columns.stride, channels});
  taps = reversed(reversed(taps, 2, {0, row_taps}), 4, {0, column_taps});
  taps = reshape(permute_dims(taps, {0, 2, 4, 1, 3, 5, 6}),
                 {groups, row_taps, column_taps, members, phases * channels});
  if (finish.bias.defined()) {
    const Tensor bias = reshape(finish.bias, {groups, 1, channels});
    finish.bias = reshape(broadcast_to(bias, {groups, phases, channels}), {-1});
  }
  for (const Tile& tile : tiles_of(outputs[0])) {
    const Slide some_rows = over(rows, tile.rows), some_columns = over(columns, tile.columns);
    const Geometry shared = {shared_windows(some_rows), shared_windows(some_columns), groups};
    const std::vector<Tensor> joined = conv_fprop(
        along(grad, 0, tile.images), permute_dims(taps, {0, 4, 1, 2, 3}), shared, finish);
    for (size_t i = 0; i < outputs.size(); ++i)
      interleave(tile.of(outputs[i]), joined[i], {some_rows, some_columns, groups});
  }
}

/// One phase's convolution. The outputs and the terms of `finish` have just its elements.
void phase_into(const std::vector<Tensor>& outputs, const Tensor& grad, const Tensor& taps,
                const Geometry& phase, const Finish& finish) {
  if (is_direct(grad, taps.shape(), phase)) return direct_into(outputs, grad, taps, phase, finish);
  for (const Tile& tile : tiles_of(outputs[0])) {
    const Geometry some = {some_of(phase.rows, tile.rows), some_of(phase.columns, tile.columns),
                           phase.groups};
    const std::vector<Tensor> found =
        conv_fprop(along(grad, 0, tile.images), taps, some,
                   finish.on([&](const Tensor& whole) { return tile.of(whole); }));
    for (size_t i = 0; i < outputs.size(); ++i) assign(tile.of(outputs[i]), found[i]);
  }
}

/// For the elements that no tap reaches.
void finish_zeros_into(const std::vector<Tensor>& outputs, DType dtype, const Finish& finish) {
  std::vector<Operand> operands = finish.operands();
  operands[0] = 0.0;
  launch_map(kOp, program_for(finish.formula(dtype), operands), outputs[0].shape(), operands,
             outputs);
}

}  // namespace

std::vector<Tensor> conv_dgrad(const Tensor& grad, const Tensor& filters, const Geometry& geometry,
                               const Finish& finish) {
  const auto& [rows, columns, groups] = geometry;
  const Shape shape = {grad.shape()[0], rows.size, columns.size, groups * filters.shape()[4]};
  if (shape.numel() == 0) return finish.allocate(shape, grad);
  const std::vector<Phase> row_phases = phases_of(rows);
  const std::vector<Phase> column_phases = phases_of(columns);
  const Tensor swapped = transpose(filters, 1, 4);
  const auto taps_of = [&](const Phase& row, const Phase& column) {
    return reversed(reversed(swapped, 2, row.taps), 3, column.taps);
  };
  if (rows.stride == 1 && columns.stride == 1) {
    const Phase &row = row_phases[0], &column = column_phases[0];
    return conv_fprop(grad, taps_of(row, column), {row.slide, column.slide, groups}, finish);
  }

  std::vector<Tensor> outputs = finish.allocate(shape, grad);
  if (!finish.skip.defined() && !finish.residual.defined() &&
      joins_phases(grad.device(), geometry) && !is_direct(grad, swapped.shape(), geometry) &&
      !is_depthwise(swapped.shape())) {
    joined_phases_into(outputs, grad, filters, geometry, finish);
    return outputs;
  }
  const Finish spread = finish.spread_to(shape);
  if (std::ssize(row_phases) < rows.stride || std::ssize(column_phases) < columns.stride)
    finish_zeros_into(outputs, grad.dtype(), spread);
  for (const Phase& row : row_phases) {
    for (const Phase& column : column_phases) {
      const auto part = [&](const Tensor& whole) {
        return along(along(whole, 1, row.elements), 2, column.elements);
      };
      phase_into(parts_of(outputs, part), grad, taps_of(row, column),
                 {row.slide, column.slide, groups}, spread.on(part));
    }
  }
  return outputs;
}

}  // namespace tenfuse::windows
