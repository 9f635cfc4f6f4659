// From tensors to the descriptors of a backend's convolutions.

#include "backend/dispatch.hpp"
#include "ops/conv/routes.hpp"
#include "ops/core/launch.hpp"
#include "ops/core/program_views.hpp"
#include "tenfuse/conv_descriptors.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::windows {
namespace {

ConvAxis axis_of(const Slide& slide) { return {slide.stride, slide.dilation, slide.before}; }

View whole_view(const Tensor& x) { return broadcast_view(x, x.shape()); }

Shape patches_shape(const Windowed& band) {
  const auto& [rows, columns, groups] = band.geometry;
  const Shape& images = band.images.shape();
  return {groups,    images[0],    rows.count,        columns.count,
          rows.taps, columns.taps, images[3] / groups};
}

}  // namespace

Tensor implicit_patches(const Windowed& band) {
  const Tensor& x = band.images;
  const Shape all = patches_shape(band);
  const Shape shape = {all[0], all[1], all[2] * all[3], all.range(4, 7).numel()};
  return {std::make_shared<Storage>(x.device(), nullptr, shape.numel() * itemsize(x.dtype()),
                                    Storage::Kind::Borrowed),
          x.dtype(), shape, contiguous_strides(shape)};
}

void launch_implicit_gemm(const Windowed& band, bool patches_are_b, const Program& program,
                          const Tensor& a, const Tensor& b, Operands operands,
                          std::span<const Tensor> outputs) {
  const GemmArguments arguments(kOp, program, a, b, outputs[0].shape(), operands, outputs);
  dispatch(ImplicitGemmDesc{.gemm = arguments.desc({.allow_tf32 = get_allow_tf32()}),
                            .patches_are_b = patches_are_b,
                            .patches = patches_shape(band),
                            .images = whole_view(band.images),
                            .rows = axis_of(band.geometry.rows),
                            .columns = axis_of(band.geometry.columns)});
}

bool is_direct(const Tensor& x, const Shape& filters) {
  return backend_for(x.device()).has_direct_conv(x.dtype(), filters);
}

void direct_into(const std::vector<Tensor>& outputs, const Tensor& x, const Tensor& filters,
                 const Geometry& geometry, const Finish& finish) {
  const std::vector<Operand> operands = finish.operands();
  const Program& program = program_for(finish.formula(x.dtype()), operands, x.dtype());
  const std::vector<View> views = gather_views(kOp, program, outputs[0].shape(), operands, outputs);
  dispatch(DirectConvDesc{.program = program,
                          .images = whole_view(x),
                          .filters = whole_view(filters),
                          .rows = axis_of(geometry.rows),
                          .columns = axis_of(geometry.columns),
                          .inputs = std::span(views).subspan(outputs.size()),
                          .scalars = gather_scalars(kOp, program, operands),
                          .outputs = std::span(views).first(outputs.size())});
}

Tensor direct_filters(const Tensor& x, const Tensor& grad, const Geometry& geometry,
                      const Shape& shape) {
  const Tensor result = empty(shape, {.dtype = x.dtype(), .device = x.device()});
  dispatch(DirectConvWgradDesc{.images = whole_view(x),
                               .grad = whole_view(grad),
                               .rows = axis_of(geometry.rows),
                               .columns = axis_of(geometry.columns),
                               .d_filters = whole_view(result)});
  return result;
}

}  // namespace tenfuse::windows
