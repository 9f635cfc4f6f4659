#include "ops/conv/routes.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/arithmetic.hpp"
#include "core/layout.hpp"
#include "expr/program_data.hpp"
#include "ops/core/launch.hpp"
#include "tenfuse/backend.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::windows {
namespace {

/// Whether each window is one pixel, and the pixels of `x` are the rows of a matrix as they lie.
bool is_pointwise(const Tensor& x, const Geometry& geometry) {
  const auto is_identity = [](const Slide& slide) {
    return slide.taps == 1 && slide.stride == 1 && slide.before == 0 && slide.count == slide.size;
  };
  return is_identity(geometry.rows) && is_identity(geometry.columns) &&
         merged_stride(x.shape(), x.strides(), 1, 3).has_value();
}

std::vector<Tile> tiles_of_patches(const Tensor& x, const Geometry& geometry) {
  const int64_t patch = std::max<int64_t>(geometry.taps() * x.shape()[3], 1) * itemsize(x.dtype());
  return cut_into_tiles(x.shape()[0], geometry, scratch_budget(x.device()) / patch);
}

/// Images as [groups, N, pixels, channels of a group].
Tensor by_group(const Tensor& images, int64_t groups) {
  const Shape& shape = images.shape();
  return permute_dims(reshape(images, {shape[0], shape[1] * shape[2], groups, shape[3] / groups}),
                      {2, 0, 1, 3});
}

/// Whether the weights outnumber the elements of all the patches, so that a patch had better take
/// their order. A GPU's loader has only one, and a copy of the weights costs it little.
bool prefers_taps_last(const Tensor& x, const Shape& filters, const Geometry& geometry) {
  return geometry.taps() > 1 &&
         filters[1] > x.shape()[0] * geometry.rows.count * geometry.columns.count &&
         (x.device().is_cpu() || !backend_for(x.device()).has_implicit_gemm());
}

Tensor in_order(const Tensor& filters, Order order) {
  return order == Order::TapsLast ? permute_dims(filters, {0, 1, 4, 2, 3}) : filters;
}

/// The filters of an implicit GEMM. A GPU would gather an odd number of half-precision channels one
/// by one, so they are filled up with zeros.
Shape with_whole_loads(const Tensor& x, Shape filters) {
  const bool is_odd = !x.device().is_cpu() && itemsize(x.dtype()) == 2 && filters[4] % 2 != 0;
  if (is_odd) filters[4] = round_up(filters[4], 4);
  return filters;
}

Tensor padded_to(const Tensor& filters, const Shape& shape) {
  if (shape == filters.shape()) return filters;
  const Tensor padded = scratch(shape, filters);
  assign_padded(padded, filters);
  return padded;
}

/// Patches are written out only for a backend with no implicit GEMM, or a window too large for one.
bool is_implicit(const Tensor& x, const Shape& filters, const Geometry& geometry) {
  return backend_for(x.device()).has_implicit_gemm() && x.shape()[3] > 0 &&
         !is_pointwise(x, geometry) &&
         most_implicit_windows(x, with_whole_loads(x, filters), geometry) > 0;
}

/// An implicit GEMM needs tiles only to keep its indices small, and to copy `x`, whose groups are
/// to have dense channels, as many as `filters` have, or a `grad` that is not contiguous.
std::vector<Tile> tiles_of_bands(const Tensor& x, const Shape& filters, const Geometry& geometry,
                                 const Tensor& grad = {}) {
  int64_t pixels = most_implicit_windows(x, filters, geometry);
  if (grad.defined() && !grad.is_contiguous()) pixels = std::min(pixels, pixels_to_copy(grad));
  return cut_into_bands(x, geometry, filters[4], pixels);
}

/// A row for each window of the tile: [groups, images, pixels, taps * channels of a group].
Tensor patches_of(const Tensor& x, const Geometry& geometry, const Tile& tile, Order order) {
  const auto& [rows, columns, groups] = geometry;
  if (is_pointwise(x, geometry)) return by_group(tile.of(x), groups);
  const int64_t channels = x.shape()[3] / groups;
  const Tensor windows = permute_dims(
      reshape(windows_of(x, geometry, tile),
              {tile.images.count, tile.rows.count, tile.columns.count, rows.taps, columns.taps,
               groups, channels}),
      order == Order::TapsLast ? Shape{5, 0, 1, 2, 6, 3, 4} : Shape{5, 0, 1, 2, 3, 4, 6});
  const Tensor patches = windows.is_contiguous() ? windows : scratch(windows.shape(), x);
  if (!windows.is_contiguous()) assign(patches, windows);
  return reshape(patches,
                 {groups, tile.images.count, tile.pixels_per_image(), geometry.taps() * channels});
}

/// [groups, 1, taps * channels, outputs]. A copy keeps the axis that is nearest to dense.
Tensor as_right_operand(const Tensor& filters) {
  const Shape& shape = filters.shape();
  const int64_t k = shape.range(2, 5).numel();
  if (shape[1] > 1 && std::abs(filters.strides()[1]) < std::abs(filters.strides()[4]))
    return reshape(permute_dims(filters, {0, 2, 3, 4, 1}), {shape[0], 1, k, shape[1]});
  return matrix_transpose(reshape(filters, {shape[0], 1, shape[1], k}));
}

void multiply_into(const std::vector<Tensor>& outputs, const Tensor& x, const Tensor& filters,
                   const Geometry& geometry, const Finish& finish) {
  const Formula& formula = finish.formula(x.dtype());
  const bool keeps_taps_last = prefers_taps_last(x, filters.shape(), geometry) &&
                               in_order(filters, Order::TapsLast).is_contiguous();
  const Order order = keeps_taps_last ? Order::TapsLast : Order::ChannelsLast;
  const bool implicit = is_implicit(x, filters.shape(), geometry);
  const Shape shape = implicit ? with_whole_loads(x, filters.shape()) : filters.shape();
  Tensor b = as_right_operand(in_order(padded_to(filters, shape), order));
  // Groups that share their filters could be merged into the rows of one matrix.
  if (implicit && geometry.groups > 1 && b.strides()[0] == 0) b = contiguous(b);
  const std::vector<Tile> tiles = is_pointwise(x, geometry)
                                      ? cut_into_tiles(x.shape()[0], geometry, outputs[0].size())
                                  : implicit ? tiles_of_bands(x, shape, geometry)
                                             : tiles_of_patches(x, geometry);
  for (const Tile& tile : tiles) {
    const auto part = [&](const Tensor& whole) {
      return by_group(tile.of(whole), geometry.groups);
    };
    const std::vector<Operand> operands = finish.on(part).operands();
    const std::vector<Tensor> targets = parts_of(outputs, part);
    const Program& program = program_for(formula, operands, x.dtype());
    if (accumulator_of(program) == nullptr) {
      launch_map(kOp, program, targets[0].shape(), operands, targets);
    } else if (implicit) {
      const Windowed band = band_of(x, geometry, tile, shape[4]);
      launch_implicit_gemm(band, order, false, program, implicit_patches(band), b, operands,
                           targets);
    } else {
      launch_gemm(kOp, program, patches_of(x, geometry, tile, order), b, targets[0].shape(),
                  operands, targets);
    }
  }
}

}  // namespace

const Formula& Finish::formula(DType dtype) const {
  return cached_formula([](const Key& key) { return key.results(Expr::operand(0)); }, key(dtype));
}

std::vector<Tensor> Finish::allocate(const Shape& shape, const Tensor& like) const {
  if (program) return allocate_outputs(*program, shape, like.device());
  return {empty(shape, {.dtype = like.dtype(), .device = like.device()})};
}

Finish Finish::spread_to(const Shape& shape) const {
  return on([&](const Tensor& term) { return broadcast_to(term, shape); });
}

std::vector<Tensor> conv_fprop(const Tensor& x, const Tensor& filters, const Geometry& geometry,
                               const Finish& finish) {
  const Shape shape = {x.shape()[0], geometry.rows.count, geometry.columns.count,
                       geometry.groups * filters.shape()[1]};
  std::vector<Tensor> outputs = finish.allocate(shape, x);
  if (shape.numel() == 0) return outputs;
  const Finish spread = finish.spread_to(shape);
  if (is_direct(x, filters.shape(), geometry)) {
    direct_into(outputs, x, filters, geometry, spread);
  } else if (is_depthwise(filters.shape())) {
    depthwise_into(outputs, x, filters, geometry, spread);
  } else if (!suits_winograd(x, filters.shape(), geometry) ||
             !winograd_into(outputs, x, as_right_operand(filters), geometry, spread)) {
    multiply_into(outputs, x, filters, geometry, spread);
  }
  return outputs;
}

Tensor conv_wgrad(const Tensor& x, const Tensor& grad, const Geometry& geometry) {
  const auto& [rows, columns, groups] = geometry;
  const Shape shape = {groups, grad.shape()[3] / groups, rows.taps, columns.taps,
                       x.shape()[3] / groups};
  if (shape.numel() == 0 || grad.size() == 0)
    return zeros(shape, {.dtype = x.dtype(), .device = x.device()});
  if (is_direct(x, shape, geometry)) return direct_filters(x, grad, geometry, shape);
  if (is_depthwise(shape)) return depthwise_filters(x, grad, geometry, shape).astype(x.dtype());

  // A leaf's gradient is made row-major in the end.
  const Order order = prefers_taps_last(x, shape, geometry) ? Order::TapsLast : Order::ChannelsLast;
  const bool implicit = is_implicit(x, shape, geometry);
  const Shape padded = implicit ? with_whole_loads(x, shape) : shape;
  const int64_t k = padded.range(2, 5).numel();
  const bool in_bands = implicit || (is_pointwise(x, geometry) && x.is_contiguous());
  const std::vector<Tile> tiles =
      in_bands ? tiles_of_bands(x, padded, geometry, grad) : tiles_of_patches(x, geometry);
  const DType dtype = tiles.size() == 1 ? x.dtype() : compute_type(x.dtype());
  const Tensor total = empty({groups, shape[1], k}, {.dtype = dtype, .device = x.device()});
  const auto accumulate = [](DType dtype, bool is_first) {
    const auto [acc, earlier] = operands<2>();
    return Result{is_first ? acc : acc + earlier, dtype};
  };
  const std::vector<Operand> operands = {Tensor(), total};
  for (const Tile& tile : tiles) {
    const int64_t pixels = tile.images.count * tile.pixels_per_image();
    const Tensor a =
        reshape(by_group(contiguous(tile.of(grad)), groups), {groups, pixels, shape[1]});
    const Formula& formula = cached_formula(accumulate, dtype, &tile == tiles.data());
    const Program& program = program_for(formula, operands, x.dtype());
    if (implicit) {
      const Windowed band = band_of(x, geometry, tile, padded[4]);
      const Tensor b = reshape(implicit_patches(band), {groups, pixels, k});
      launch_implicit_gemm(band, order, true, program, matrix_transpose(a), b, operands,
                           {&total, 1});
    } else {
      const Tensor b = reshape(patches_of(x, geometry, tile, order), {groups, pixels, k});
      launch_gemm(kOp, program, matrix_transpose(a), b, total.shape(), operands, {&total, 1});
    }
  }
  const Tensor result = total.astype(x.dtype());
  if (order == Order::ChannelsLast) return along(reshape(result, padded), 4, {0, shape[4]});
  return permute_dims(reshape(result, {groups, shape[1], shape[4], shape[2], shape[3]}),
                      {0, 1, 3, 4, 2});
}

}  // namespace tenfuse::windows
