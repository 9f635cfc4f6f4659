// From tensors to the descriptors of a backend's direct convolution.

#include "backend/dispatch.hpp"
#include "ops/conv/routes.hpp"
#include "ops/core/program_views.hpp"
#include "tenfuse/conv_descriptors.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse::windows {
namespace {

ConvAxis axis_of(const Slide& slide) { return {slide.stride, slide.dilation, slide.before}; }

View whole_view(const Tensor& x) { return broadcast_view(x, x.shape()); }

}  // namespace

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
