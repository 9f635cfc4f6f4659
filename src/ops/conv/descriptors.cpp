// From tensors to the descriptors of a backend's convolutions.

#include <algorithm>
#include <cstdlib>

#include "backend/dispatch.hpp"
#include "ops/conv/routes.hpp"
#include "ops/core/launch.hpp"
#include "ops/core/program_views.hpp"
#include "tenfuse/conv_descriptors.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::windows {
namespace {

ConvAxis axis_of(const Slide& slide) { return {slide.stride, slide.dilation, slide.before}; }

Shape patches_shape(const Windowed& band) {
  const auto& [rows, columns, groups] = band.geometry;
  const Shape& images = band.images.shape();
  return {groups,    images[0],    rows.count,        columns.count,
          rows.taps, columns.taps, images[3] / groups};
}

/// The CPU's direct kernel packs any layout. A GPU's reads along the channels.
bool suits_direct_kernel(const Tensor& x) { return x.device().is_cpu() || has_dense_channels(x); }

void launch_direct(const std::vector<Tensor>& outputs, const Windowed& band, const Tensor& filters,
                   const Finish& finish) {
  const std::vector<Operand> operands = finish.operands();
  const Program& program = program_for(finish.formula(filters.dtype()), operands, filters.dtype());
  const std::vector<View> views = gather_views(kOp, program, outputs[0].shape(), operands, outputs);
  dispatch(DirectConvDesc{.program = program,
                          .images = whole_view(band.images),
                          .filters = whole_view(filters),
                          .rows = axis_of(band.geometry.rows),
                          .columns = axis_of(band.geometry.columns),
                          .inputs = std::span(views).subspan(outputs.size()),
                          .scalars = gather_scalars(kOp, program, operands),
                          .outputs = std::span(views).first(outputs.size())});
}

Tensor launch_direct_wgrad(const Tensor& x, const Tensor& grad, const Geometry& geometry,
                           const Shape& shape) {
  const Tensor result = empty(shape, {.dtype = x.dtype(), .device = x.device()});
  const Tensor dense_grad = suits_direct_kernel(grad) ? grad : contiguous(grad);
  dispatch(DirectConvWgradDesc{.images = whole_view(x),
                               .grad = whole_view(dense_grad),
                               .rows = axis_of(geometry.rows),
                               .columns = axis_of(geometry.columns),
                               .d_filters = whole_view(result)});
  return result;
}

}  // namespace

bool has_small_indices(const Tensor& x, const Shape& filters, const Geometry& geometry,
                       int64_t copies) {
  const auto reach = [](const Slide& slide) {
    return slide.size + std::abs(slide.before) + slide.count * slide.stride + slide.span();
  };
  const int64_t windows = x.shape()[0] * geometry.rows.count * geometry.columns.count;
  return std::max({reach(geometry.rows), reach(geometry.columns), copies * windows, x.shape()[3],
                   filters[0] * filters[1], filters.range(2, 5).numel()}) <= kMaxConvIndex;
}

int64_t most_implicit_windows(const Tensor& x, const Shape& filters, const Geometry& geometry) {
  const auto& [rows, columns, groups] = geometry;
  if (has_small_indices(x, filters, geometry, groups)) return kMaxConvIndex;
  // A band's size, and its padding, are each within the reach of its windows.
  constexpr int64_t kMostReach = kMaxConvIndex / 8;
  if (std::max({rows.span(), columns.span(), groups * filters[4], groups * filters[1],
                filters.range(2, 5).numel()}) > kMostReach) {
    return 0;
  }
  return std::max<int64_t>(kMostReach / std::max({rows.stride, columns.stride, groups}), 1);
}

Tensor implicit_patches(const Windowed& band) {
  const Tensor& x = band.images;
  const Shape all = patches_shape(band);
  const Shape shape = {all[0], all[1], all[2] * all[3], all.range(4, 7).numel()};
  return {std::make_shared<Storage>(x.device(), nullptr, shape.numel() * itemsize(x.dtype()),
                                    Storage::Kind::Borrowed),
          x.dtype(), shape, contiguous_strides(shape)};
}

void launch_implicit_gemm(const Windowed& band, Order order, bool patches_are_b,
                          const Program& program, const Tensor& a, const Tensor& b,
                          Operands operands, std::span<const Tensor> outputs) {
  const GemmArguments arguments(kOp, program, a, b, outputs[0].shape(), operands, outputs);
  dispatch(ImplicitGemmDesc{.gemm = arguments.desc({.allow_tf32 = get_allow_tf32()}),
                            .patches_are_b = patches_are_b,
                            .patches = patches_shape(band),
                            .images = whole_view(band.images),
                            .rows = axis_of(band.geometry.rows),
                            .columns = axis_of(band.geometry.columns),
                            .has_taps_last = order == Order::TapsLast});
}

bool is_direct(const Tensor& x, const Shape& filters, const Geometry& geometry) {
  return backend_for(x.device()).has_direct_conv(x.dtype(), filters) &&
         has_small_indices(x, filters, geometry, 1);
}

void direct_into(const std::vector<Tensor>& outputs, const Tensor& x, const Tensor& filters,
                 const Geometry& geometry, const Finish& finish) {
  if (suits_direct_kernel(x)) return launch_direct(outputs, {x, geometry}, filters, finish);
  const int64_t channels = filters.shape()[4];
  for (const Tile& tile : cut_into_bands(x, geometry, channels, kMaxConvIndex)) {
    const auto part = [&](const Tensor& whole) { return tile.of(whole); };
    launch_direct(parts_of(outputs, part), band_of(x, geometry, tile, channels), filters,
                  finish.on(part));
  }
}

Tensor direct_filters(const Tensor& x, const Tensor& grad, const Geometry& geometry,
                      const Shape& shape) {
  if (suits_direct_kernel(x) && suits_direct_kernel(grad))
    return launch_direct_wgrad(x, grad, geometry, shape);
  const std::vector<Tile> tiles = cut_into_bands(
      x, geometry, shape[4], suits_direct_kernel(grad) ? kMaxConvIndex : pixels_to_copy(grad));
  // Several tiles' sums are rounded only once they are added.
  const DType dtype = tiles.size() == 1 ? x.dtype() : compute_type(x.dtype());
  Tensor total;
  for (const Tile& tile : tiles) {
    const Windowed band = band_of(x, geometry, tile, shape[4]);
    const Tensor sums = launch_direct_wgrad(band.images.astype(dtype), tile.of(grad).astype(dtype),
                                            band.geometry, shape);
    total = total.defined() ? total + sums : sums;
  }
  return total.astype(x.dtype());
}

}  // namespace tenfuse::windows
