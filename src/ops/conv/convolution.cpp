// A convolution's sums, the gradient of its images and that of its filters are each linear in two
// of {images, filters, gradient of the sums}, and each has the other two as its gradients. So the
// three, recorded, can be differentiated any number of times.

#include "tenfuse/ops/convolution.hpp"

#include "expr/op_table.hpp"
#include "ops/conv/routes.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/sum_to.hpp"
#include "ops/fused/builtin_epilogue.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

using autograd::Backward;
using autograd::Gradients;
using windows::Finish;
using windows::Geometry;

/// What a tensor is needed for only if the gradient of `other` is.
Tensor if_tracked(const Tensor& other, const Tensor& x) {
  return autograd::is_tracked(other) ? x : Tensor();
}

template <class Work>
auto unrecorded(const Work& work) {
  const auto guard = no_grad();
  return work();
}

/// The shape and dtype of a term, which need not be kept for its gradient.
struct Term {
  Shape shape;
  DType dtype = DType::Float32;

  explicit Term(const Tensor& x) {
    if (!x.defined()) return;
    shape = x.shape();
    dtype = x.dtype();
  }
  Tensor gradient(const Tensor& grad) const { return sum_to(grad, shape).astype(dtype); }
};

class Convolution {
 public:
  Convolution(const char* op, const Geometry& geometry) : op_(op), geometry_(geometry) {}

  Tensor forward(const Tensor& x, const Tensor& filters, Finish finish = {}) const {
    const Activation activation = finish.activation;
    const bool activates = activation != Activation::None &&
                           autograd::any_tracked({x, filters, finish.bias, finish.skip});
    finish.keep = activates && (finish.residual.defined() || !gradient_reads_result(activation));
    const std::vector<Tensor> outputs =
        unrecorded([&] { return windows::correlate(x, filters, geometry_, finish); });
    const std::vector<Tensor> inputs = {x, filters, finish.bias, finish.skip, finish.residual};
    if (!autograd::any_tracked(inputs)) return outputs[0];

    const auto gradient = [*this, activation, bias = Term(finish.bias), skip = Term(finish.skip),
                           residual = Term(finish.residual)](const Backward& backward) {
      const std::vector<bool>& wants = backward.wants;
      Gradients gradients(wants.size());
      if (wants[4] && backward.grad().defined()) gradients[4] = residual.gradient(backward.grad());
      if (!wants[0] && !wants[1] && !wants[2] && !wants[3]) return gradients;
      const auto [d_sums, d_bias] = before_activation(activation, backward);
      if (wants[0]) gradients[0] = images_gradient(d_sums, backward.saved[1]);
      if (wants[1]) gradients[1] = filters_gradient(backward.saved[0], d_sums);
      if (wants[2]) gradients[2] = bias.gradient(d_bias);
      if (wants[3]) gradients[3] = skip.gradient(d_sums);
      return gradients;
    };
    autograd::record_node(
        op_, outputs, inputs,
        {if_tracked(filters, x), if_tracked(x, filters), activates ? outputs.back() : Tensor()},
        gradient);
    return outputs[0];
  }

 private:
  /// The gradient of what the activation was given, and the terms of the bias's gradient: the same,
  /// or already summed in the same pass. Only a second derivative gives the kept value a gradient.
  std::array<Tensor, 2> before_activation(Activation activation, const Backward& backward) const {
    Tensor grad = backward.grad();
    Tensor direct = backward.grads.size() > 1 ? backward.grads[1] : Tensor();
    if (direct.defined() && gradient_reads_result(activation))
      grad = plus(grad, std::exchange(direct, {}));
    if (grad.defined() && activation != Activation::None) {
      const Tensor& kept = backward.saved[2];
      const bool sums = backward.wants[2] && !direct.defined();
      const std::vector<Tensor> results =
          apply_map(op_, activation_gradient_formula(activation, kept.dtype(), sums), {grad, kept});
      if (sums) return {results[0], results[1]};
      grad = results[0];
    }
    grad = plus(grad, direct);
    return {grad, grad};
  }

  static Tensor plus(const Tensor& a, const Tensor& b) {
    return !a.defined() ? b : !b.defined() ? a : a + b;
  }

  Tensor images_gradient(const Tensor& grad, const Tensor& filters) const {
    return autograd::record(
        op_, unrecorded([&] { return windows::correlate_back(grad, filters, geometry_); }),
        {grad, filters}, {grad, filters}, [*this](const Backward& backward) {
          const Tensor& x = backward.grad();
          return Gradients{backward.wants[0] ? forward(x, backward.saved[1]) : Tensor(),
                           backward.wants[1] ? filters_gradient(x, backward.saved[0]) : Tensor()};
        });
  }

  Tensor filters_gradient(const Tensor& x, const Tensor& grad) const {
    return autograd::record(
        op_, unrecorded([&] { return windows::correlate_filters(x, grad, geometry_); }), {x, grad},
        {x, grad}, [*this](const Backward& backward) {
          const Tensor& filters = backward.grad();
          return Gradients{
              backward.wants[0] ? images_gradient(backward.saved[1], filters) : Tensor(),
              backward.wants[1] ? forward(backward.saved[0], filters) : Tensor()};
        });
  }

  const char* op_;
  Geometry geometry_;
};

void check_factors(const char* op, int64_t axes, const Tensor& x, const Tensor& weight,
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

Tensor convolve(const char* op, int64_t axes, const Tensor& x, const Tensor& weight,
                const Tensor& bias, const ConvolutionOptions& options) {
  check_factors(op, axes, x, weight, options.groups);
  common_device(op, {x, weight, bias, options.skip, options.residual});
  const auto [rows, columns] = windows::plan_slides(
      op, x.shape(), axes,
      {weight.shape().range(2, weight.ndim()), options.stride, options.padding, options.dilation});
  const int64_t outputs = weight.shape()[0];
  Shape shape = x.shape();
  shape[-axes - 1] = outputs;
  if (axes == 2) shape[-2] = rows.count;
  shape[-1] = columns.count;
  if (bias.defined()) check_same_shape(op, "bias", bias, {outputs});
  if (options.skip.defined()) check_broadcasts(op, "skip", options.skip, shape);
  if (options.residual.defined()) check_broadcasts(op, "residual", options.residual, shape);

  const int64_t groups = options.groups;
  const Tensor filters = reshape(as_images(weight, axes), {groups, outputs / groups, rows.taps,
                                                           columns.taps, weight.shape()[1]});
  const Finish finish = {bias, as_images(options.skip, axes), as_images(options.residual, axes),
                         options.activation};
  const Tensor y =
      Convolution(op, {rows, columns, groups}).forward(as_images(x, axes), filters, finish);
  return reshape(windows::channels_first(y), shape);
}

}  // namespace

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const ConvolutionOptions& options) {
  return convolve("conv2d", 2, x, weight, bias, options);
}

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const ConvolutionOptions& options) {
  return convolve("conv1d", 1, x, weight, bias, options);
}

}  // namespace tenfuse
