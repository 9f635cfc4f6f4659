#include "tenfuse/ops/norm.hpp"

#include <array>
#include <limits>

#include "autograd/engine.hpp"
#include "backend/dispatch.hpp"
#include "core/layout.hpp"
#include "ops/core/apply_map.hpp"
#include "tenfuse/norm_gradients_descriptor.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/norm_steps.hpp"
#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

using autograd::Backward;
using autograd::Gradients;

struct Norm {
  const char* op;
  double eps;
  bool centered;
};

View view_of(const Tensor& x) {
  if (!x.defined()) return {};
  return {x.storage().get(), x.byte_offset(), x.dtype(), x.shape(), x.strides()};
}

/// The gradients from public ops, for a backward that is itself recorded.
Gradients recorded_gradients(const Backward& backward, Norm norm) {
  const DType dtype = backward.grad().dtype(), wide = compute_type(dtype);
  const Tensor grad = backward.grad().astype(wide), x = backward.saved[0].astype(wide);
  const Tensor& weight = backward.saved[1];
  const auto row_mean = [](const Tensor& values) { return mean(values, 1, true); };
  const auto centre = [&](const Tensor& values) {
    return norm.centered ? values - row_mean(values) : values;
  };
  // The second pass takes off what the rounding of a large mean leaves.
  const Tensor offset = centre(centre(x));
  const Tensor scale = 1 / sqrt(row_mean(offset * offset) + norm.eps);
  const Tensor u = offset * scale, g = weight.defined() ? grad * weight : grad;
  return {(scale * (centre(g) - u * row_mean(g * u))).astype(dtype),
          backward.wants[1] ? sum(grad * u, 0).astype(dtype) : Tensor(),
          backward.wants[2] ? sum(grad, 0).astype(dtype) : Tensor()};
}

Results parameter_gradients(DType dtype, bool centered, bool of_weight, bool of_bias) {
  const auto [grad, x, origin, scale, rest] = operands<5>();
  const Expr offset = centered ? x - origin - rest : x;
  Results results;
  if (of_weight) results.push_back({grad * (offset * scale), dtype, ReduceAxis::Rows});
  if (of_bias) results.push_back({grad, dtype, ReduceAxis::Rows});
  return results;
}

/// One pass for all of them, if the backend has it; else nothing. `on_tape`, it also adds in the
/// gradient that the input has so far, which spares a residual stream a pass of its own.
Gradients one_pass_gradients(const Backward& backward, Norm norm, bool on_tape) {
  const Tensor& x = backward.saved[0];
  if (!backward.wants[0] || x.size() == 0) return {};
  NormGradientsDesc desc{{view_of(backward.grad()),
                          view_of(x),
                          view_of(backward.saved[1]),
                          view_of(backward.saved[2]),
                          {},
                          norm.centered}};
  const Backend& backend = backend_for(x.device());
  if (!backend.has_norm_gradients(desc)) return {};
  Tensor so_far = on_tape ? autograd::take_gradient_so_far(0, contiguous) : Tensor();
  if (so_far.defined()) so_far = reshape(so_far, x.shape());
  desc.addend = view_of(so_far);
  if (!backend.has_norm_gradients(desc)) {
    so_far = clone(so_far);
    desc.addend = view_of(so_far);
  }
  const auto row = [&](bool wanted) {
    return wanted ? empty({x.shape()[1]}, {x.dtype(), x.device()}) : Tensor();
  };
  Gradients gradients = {empty_like(x), row(backward.wants[1]), row(backward.wants[2])};
  desc.backward.result = view_of(gradients[0]);
  desc.d_weight = view_of(gradients[1]);
  desc.d_bias = view_of(gradients[2]);
  dispatch(desc);
  return gradients;
}

Gradients fused_gradients(const Backward& backward, Norm norm, bool on_tape = false) {
  if (Gradients all = one_pass_gradients(backward, norm, on_tape); !all.empty()) return all;
  const Tensor &grad = backward.grad(), &x = backward.saved[0], &statistics = backward.saved[2];
  const bool of_weight = backward.wants[1], of_bias = backward.wants[2];
  Gradients gradients(3);
  if (backward.wants[0]) gradients[0] = empty_like(x);
  if (backward.wants[0] && x.size() > 0) {
    dispatch(NormBackwardDesc{view_of(grad), view_of(x), view_of(backward.saved[1]),
                              view_of(statistics), view_of(gradients[0]), norm.centered});
  }
  if (!of_weight && !of_bias) return gradients;
  const Formula& formula = cached_formula([](auto... key) { return parameter_gradients(key...); },
                                          x.dtype(), norm.centered, of_weight, of_bias);
  const auto column = [&](int64_t index) { return slice(statistics, 1, index, index + 1); };
  const std::vector<Tensor> sums =
      apply_map(norm.op, formula, {grad, x, column(0), column(1), column(2)});
  if (of_weight) gradients[1] = sums.front();
  if (of_bias) gradients[2] = sums.back();
  return gradients;
}

/// `x` is a matrix, and the three share a dtype.
steps::NormForward run_norm(Norm norm, const Tensor& x, const Tensor& weight, const Tensor& bias,
                            bool keep) {
  const Tensor y = empty_like(x);
  Tensor statistics;
  if (keep) {
    statistics = empty({x.shape()[0], 3}, {.dtype = compute_type(x.dtype()), .device = x.device()});
  }
  if (y.size() > 0) {
    dispatch(NormDesc{view_of(x), view_of(weight), view_of(bias), view_of(y), view_of(statistics),
                      norm.eps, norm.centered});
  }
  return {y, statistics};
}

/// The node's input is `x` itself, and not its view as a `matrix`, so that backward finds the
/// gradient that `x` has from its other uses.
Tensor normalize_rows(Norm norm, Tensor x, const Shape& matrix, const Tensor& weight,
                      const Tensor& bias) {
  if (x.size() > 0 && !reshaped_strides(x.shape(), x.strides(), matrix)) x = contiguous(x);
  const auto [y, statistics] = run_norm(norm, reshape(x.detach(), matrix), weight, bias,
                                        autograd::any_tracked({x, weight, bias}));
  const auto gradient = [norm, matrix](const Backward& backward) {
    const Tensor& input = backward.saved[0];
    const std::array grads = {reshape(backward.grad(), matrix)};
    const std::array saved = {reshape(input, matrix), backward.saved[1], backward.saved[2]};
    const Backward of_rows{grads, saved, backward.wants};
    Gradients d = is_grad_enabled() ? recorded_gradients(of_rows, norm)
                                    : fused_gradients(of_rows, norm, true);
    if (d[0].defined()) d[0] = reshape(d[0], input.shape());
    return d;
  };
  return autograd::record(norm.op, reshape(y, x.shape()), {x, weight, bias},
                          {x, weight, statistics}, gradient);
}

Tensor normalize(Norm norm, const Tensor& x, const Shape& shape, const Tensor& weight,
                 const Tensor& bias) {
  const int64_t first = x.ndim() - shape.size();
  if (shape.empty() || first < 0 || x.shape().range(first, x.ndim()) != shape) {
    fail<ShapeMismatch>(norm.op, "the input is ", x.shape(), ", normalized_shape is ", shape,
                        "; it must be the sizes of one or more last axes");
  }
  if (!(norm.eps >= 0))
    fail<InvalidArgument>(norm.op, "eps is ", norm.eps, "; it must be 0 or more");
  common_device(norm.op, {x, weight, bias});
  DType dtype = x.dtype();
  for (const auto& [name, parameter] : {std::pair("weight", &weight), std::pair("bias", &bias)}) {
    if (!parameter->defined()) continue;
    check_floating(norm.op, *parameter);
    check_same_shape(norm.op, name, *parameter, shape);
    dtype = promote_types(dtype, parameter->dtype());
  }
  const auto as = [&](const Tensor& tensor, const Shape& flat) {
    if (!tensor.defined()) return tensor;
    return (tensor.shape() == flat ? tensor : reshape(tensor, flat)).astype(dtype);
  };
  const int64_t extent = shape.numel();
  const Tensor y =
      normalize_rows(norm, x.astype(dtype), {x.shape().range(0, first).numel(), extent},
                     as(weight, {extent}), as(bias, {extent}));
  return y.astype(x.dtype());
}

constexpr const char* kLayerNorm = "layer_norm";
constexpr const char* kRmsNorm = "rms_norm";

/// A step's `x`, as a matrix.
Tensor checked_rows(const char* op, const Tensor& x, const Tensor& weight,
                    const Tensor& bias = {}) {
  check_floating(op, x);
  if (x.ndim() == 0) fail<ShapeMismatch>(op, "the input has no axis");
  common_device(op, {x, weight, bias});
  for (const auto& [name, parameter] : {std::pair("weight", &weight), std::pair("bias", &bias)}) {
    if (!parameter->defined()) continue;
    check_same_shape(op, name, *parameter, {x.shape()[-1]});
    check_same_dtype(op, name, *parameter, x.dtype());
  }
  return reshape(x, {x.shape().range(0, x.ndim() - 1).numel(), x.shape()[-1]});
}

steps::NormForward forward_step(Norm norm, const Tensor& x, const Tensor& weight,
                                const Tensor& bias) {
  const auto [y, statistics] =
      run_norm(norm, checked_rows(norm.op, x, weight, bias), weight, bias, true);
  return {reshape(y, x.shape()), statistics};
}

steps::NormGradients backward_step(Norm norm, const Tensor& grad, const Tensor& x,
                                   const Tensor& weight, const Tensor& statistics,
                                   steps::NormWanted wanted) {
  const Tensor rows = checked_rows(norm.op, x, weight);
  check_alike(norm.op, "grad", grad, x);
  check_defined(norm.op, {statistics});
  common_device(norm.op, {grad, x, statistics});
  check_same_shape(norm.op, "statistics", statistics, {rows.shape()[0], 3});
  const std::array grads = {reshape(grad, rows.shape())};
  const std::array saved = {rows, weight, contiguous(statistics.astype(compute_type(x.dtype())))};
  const Gradients d = fused_gradients(
      {grads, saved, {wanted.x, wanted.weight && weight.defined(), wanted.bias && norm.centered}},
      norm);
  return {wanted.x ? reshape(d[0], x.shape()) : Tensor(), d[1], d[2]};
}

}  // namespace

namespace steps {

NormForward rms_norm_forward(const Tensor& x, const Tensor& weight, double eps) {
  return forward_step({kRmsNorm, eps, false}, x, weight, {});
}

NormGradients rms_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& weight,
                                const Tensor& statistics, NormWanted wanted) {
  return backward_step({kRmsNorm, 0, false}, grad, x, weight, statistics, wanted);
}

NormForward layer_norm_forward(const Tensor& x, const Tensor& weight, const Tensor& bias,
                               double eps) {
  return forward_step({kLayerNorm, eps, true}, x, weight, bias);
}

NormGradients layer_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& weight,
                                  const Tensor& statistics, NormWanted wanted) {
  return backward_step({kLayerNorm, 0, true}, grad, x, weight, statistics, wanted);
}

}  // namespace steps

Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight,
                  const Tensor& bias, double eps) {
  check_floating(kLayerNorm, x);
  return normalize({kLayerNorm, eps, true}, x, normalized_shape, weight, bias);
}

Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight,
                std::optional<double> eps) {
  check_floating(kRmsNorm, x);
  const double least = x.dtype() == DType::Float64 ? std::numeric_limits<double>::epsilon()
                                                   : std::numeric_limits<float>::epsilon();
  return normalize({kRmsNorm, eps.value_or(least), false}, x, normalized_shape, weight, {});
}

}  // namespace tenfuse
