// A convolution's sums, the gradient of its images and that of its filters are each linear in two
// of {images, filters, gradient of the sums}, and each has the other two as its gradients. So the
// three, recorded, can be differentiated any number of times.

#include "tenfuse/ops/convolution.hpp"

#include <algorithm>

#include "ops/conv/routes.hpp"
#include "ops/core/fused_pair.hpp"
#include "ops/fused/builtin_epilogue.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

using autograd::Backward;
using autograd::Gradients;
using windows::Finish;
using windows::Geometry;

template <class Work>
auto unrecorded(const Work& work) {
  const auto guard = no_grad();
  return work();
}

class Convolution {
 public:
  Convolution(const char* op, const Geometry& geometry) : op_(op), geometry_(geometry) {}

  /// `activation(sums + bias + skip) + residual`.
  Tensor forward(const Tensor& x, const Tensor& filters, Finish finish = {},
                 const ActivationFunction& activation = Activation::None) const {
    const Shape shape = {x.shape()[0], geometry_.rows.count, geometry_.columns.count,
                         geometry_.groups * filters.shape()[1]};
    return with_epilogue(
        x, filters, shape, std::move(finish), activation,
        [&](const Finish& planned) { return windows::conv_fprop(x, filters, geometry_, planned); },
        [*this](const Tensor& grad, const Tensor& x, const Tensor& filters) {
          return std::array{filters.defined() ? dgrad(grad, filters) : Tensor(),
                            x.defined() ? wgrad(x, grad) : Tensor()};
        });
  }

  Tensor dgrad(const Tensor& grad, const Tensor& filters, Finish finish = {},
               const ActivationFunction& activation = Activation::None) const {
    const Shape shape = {grad.shape()[0], geometry_.rows.size, geometry_.columns.size,
                         geometry_.groups * filters.shape()[4]};
    return with_epilogue(
        grad, filters, shape, std::move(finish), activation,
        [&](const Finish& planned) {
          return windows::conv_dgrad(grad, filters, geometry_, planned);
        },
        [*this](const Tensor& x, const Tensor& grad, const Tensor& filters) {
          return std::array{filters.defined() ? forward(x, filters) : Tensor(),
                            grad.defined() ? wgrad(x, grad) : Tensor()};
        });
  }

 private:
  /// Records the outputs of `run`, whose sums are made of `a` and `filters`.
  Tensor with_epilogue(const Tensor& a, const Tensor& filters, const Shape& shape, Finish finish,
                       const ActivationFunction& activation,
                       const std::function<std::vector<Tensor>(const Finish&)>& run,
                       ProgramBackward::Through through) const {
    const BuiltinEpilogue epilogue{a.dtype(), activation.form(), finish.bias.defined(),
                                   finish.skip.defined(), finish.residual.defined()};
    if (!activation.numbers().empty()) {
      finish.numbers.assign(BuiltinEpilogue::FirstNumber - BuiltinEpilogue::Alpha, 0);
      finish.numbers.insert(finish.numbers.end(), activation.numbers().begin(),
                            activation.numbers().end());
    }
    const std::vector<Operand> operands = finish.operands();
    const ProgramCall call{op_,      program_for(epilogue.formula(), operands, a.dtype()),
                           shape,    a.device(),
                           operands, a,
                           filters,  a.dtype()};
    const SavedForBackward plan = call.plan(call.tracked());
    finish.program = plan.forward;
    const std::vector<Tensor> outputs = unrecorded([&] { return run(finish); });
    ProgramBackward(call, plan, std::move(through)).record(call, outputs);
    return outputs[0];
  }

  Tensor wgrad(const Tensor& x, const Tensor& grad) const {
    return autograd::record(
        op_, unrecorded([&] { return windows::conv_wgrad(x, grad, geometry_); }), {x, grad},
        {x, grad}, [*this](const Backward& backward) {
          const Tensor& filters = backward.grad();
          return Gradients{backward.wants[0] ? dgrad(backward.saved[1], filters) : Tensor(),
                           backward.wants[1] ? forward(backward.saved[0], filters) : Tensor()};
        });
  }

  const char* op_;
  Geometry geometry_;
};

/// Returns the channels of `x`.
int64_t check_input(const char* op, int64_t axes, const Tensor& x, const Tensor& weight,
                    int64_t groups) {
  check_floating(op, x);
  check_defined(op, {weight});
  const char* spatial = axes == 1 ? "L]" : "H, W]";
  if (x.ndim() != axes + 1 && x.ndim() != axes + 2) {
    fail<ShapeMismatch>(op, "the input is ", x.shape(), "; it must be [N, C, ", spatial, " or [C, ",
                        spatial);
  }
  const int64_t channels = x.shape()[-axes - 1];
  if (groups < 1 || channels % groups != 0) {
    fail<InvalidArgument>(op, "groups is ", groups, "; it must be a positive divisor of the ",
                          channels, " channels of the input, which is ", x.shape());
  }
  return channels;
}

void check_operands(const char* op, int64_t axes, const Tensor& x, const Tensor& weight,
                    int64_t groups) {
  const int64_t channels = check_input(op, axes, x, weight, groups);
  if (weight.ndim() != axes + 2 || weight.shape()[1] != channels / groups) {
    fail<ShapeMismatch>(op, "the input is ", x.shape(), ", weight is ", weight.shape(),
                        "; with groups = ", groups, ", weight must be [out_channels, ",
                        channels / groups, axes == 1 ? ", length]" : ", height, width]");
  }
  if (weight.shape()[0] % groups != 0) {
    fail<InvalidArgument>(op, "groups is ", groups, "; it must divide the ", weight.shape()[0],
                          " output channels of weight, which is ", weight.shape());
  }
  check_same_dtype(op, "weight", weight, x.dtype());
}

/// A tensor that broadcasts to [N, C, (H,) W], as one that broadcasts to [N, H, W, C].
Tensor as_images(const Tensor& x, int64_t axes) {
  if (!x.defined()) return x;
  Shape shape = x.shape();
  while (shape.size() < axes + 2) shape.insert(0, 1);
  if (axes == 1) shape.insert(2, 1);
  return windows::channels_last(reshape(x, shape));
}

/// The terms of the epilogue, checked against a result of `shape`.
template <class Options>
Finish finish_of(const char* op, int64_t axes, const Shape& shape, const Tensor& bias,
                 const Options& options) {
  if (bias.defined()) check_same_shape(op, "bias", bias, {shape[-axes - 1]});
  if (options.skip.defined()) check_broadcasts(op, "skip", options.skip, shape);
  if (options.residual.defined()) check_broadcasts(op, "residual", options.residual, shape);
  return {bias, as_images(options.skip, axes), as_images(options.residual, axes)};
}

Tensor convolve(const char* op, int64_t axes, const Tensor& x, const Tensor& weight,
                const Tensor& bias, const ConvolutionOptions& options) {
  check_operands(op, axes, x, weight, options.groups);
  common_device(op, {x, weight, bias, options.skip, options.residual});
  const auto [rows, columns] = windows::plan_slides(
      op, x.shape(), axes,
      {weight.shape().range(2, weight.ndim()), options.stride, options.padding, options.dilation});
  const int64_t outputs = weight.shape()[0];
  Shape shape = x.shape();
  shape[-axes - 1] = outputs;
  if (axes == 2) shape[-2] = rows.count;
  shape[-1] = columns.count;
  const Finish finish = finish_of(op, axes, shape, bias, options);

  const int64_t groups = options.groups;
  const Tensor filters = reshape(as_images(weight, axes), {groups, outputs / groups, rows.taps,
                                                           columns.taps, weight.shape()[1]});
  const Tensor y = Convolution(op, {rows, columns, groups})
                       .forward(as_images(x, axes), filters, finish, options.activation);
  return reshape(windows::channels_first(y), shape);
}

/// The windows of the convolution whose result has the spatial sizes of `shape`.
Geometry transposed_geometry(const char* op, int64_t axes, const Shape& shape, const Shape& kernel,
                             const ConvTransposeOptions& options) {
  const auto each = [&](const char* name, const PerAxis& given, int64_t least) {
    return windows::for_each_axis(op, name, given, axes, least);
  };
  const Shape counts = each("the input's size", shape.range(shape.size() - axes, shape.size()), 1);
  const Shape taps = each("the kernel's size", kernel, 1),
              stride = each("stride", options.stride, 1);
  const Shape dilation = each("dilation", options.dilation, 1);
  const Shape padding = each("padding", options.padding, 0);
  const Shape extra = each("output_padding", options.output_padding, 0);
  Geometry geometry{{}, {}, options.groups};
  for (int64_t axis = -axes; axis < 0; ++axis) {
    if (extra[axis] >= std::max(stride[axis], dilation[axis])) {
      fail<InvalidArgument>(op, "output_padding is ", extra[axis],
                            "; it must be less than the stride or the dilation");
    }
    windows::Slide& slide = axis == -1 ? geometry.columns : geometry.rows;
    slide = {
        0, counts[axis], taps[axis], stride[axis], dilation[axis], padding[axis], padding[axis]};
    slide.size = slide.position(slide.count - 1, slide.taps - 1) + 1 - slide.after + extra[axis];
    if (slide.size < 1) {
      fail<ShapeMismatch>(op, "axis ", shape.size() + axis, " of ", shape, " would get size ",
                          slide.size, "; use less padding");
    }
  }
  return geometry;
}

Tensor convolve_transposed(const char* op, int64_t axes, const Tensor& x, const Tensor& weight,
                           const Tensor& bias, const ConvTransposeOptions& options) {
  const int64_t groups = options.groups, channels = check_input(op, axes, x, weight, groups);
  if (weight.ndim() != axes + 2 || weight.shape()[0] != channels) {
    fail<ShapeMismatch>(op, "the input is ", x.shape(), ", weight is ", weight.shape(),
                        "; weight must be [", channels, ", out_channels / groups",
                        axes == 1 ? ", length]" : ", height, width]");
  }
  check_same_dtype(op, "weight", weight, x.dtype());
  common_device(op, {x, weight, bias, options.skip, options.residual});
  const Geometry geometry =
      transposed_geometry(op, axes, x.shape(), weight.shape().range(2, weight.ndim()), options);
  Shape shape = x.shape();
  shape[-axes - 1] = Shape{groups, weight.shape()[1]}.numel();
  if (axes == 2) shape[-2] = geometry.rows.size;
  shape[-1] = geometry.columns.size;
  const Finish finish = finish_of(op, axes, shape, bias, options);

  const Tensor filters = reshape(
      as_images(weight, axes),
      {groups, channels / groups, geometry.rows.taps, geometry.columns.taps, weight.shape()[1]});
  const Tensor y =
      Convolution(op, geometry).dgrad(as_images(x, axes), filters, finish, options.activation);
  return reshape(windows::channels_first(y), shape);
}

}  // namespace

Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvTransposeOptions& options) {
  return convolve_transposed("conv_transpose2d", 2, x, weight, bias, options);
}

Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvTransposeOptions& options) {
  return convolve_transposed("conv_transpose1d", 1, x, weight, bias, options);
}

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const ConvolutionOptions& options) {
  return convolve("conv2d", 2, x, weight, bias, options);
}

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const ConvolutionOptions& options) {
  return convolve("conv1d", 1, x, weight, bias, options);
}

}  // namespace tenfuse
