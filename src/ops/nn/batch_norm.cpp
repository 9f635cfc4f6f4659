#include "tenfuse/ops/batch_norm.hpp"

#include "expr/activation.hpp"
#include "expr/op_table.hpp"
#include "ops/array/moments.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/replay.hpp"
#include "ops/core/sum_to.hpp"
#include "ops/nn/or_number.hpp"
#include "ops/nn/windows.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

using autograd::Backward;
using autograd::Gradients;

constexpr const char* kOp = "batch_norm";

/// Sees [N, C, ...] as [values, C] if its channels are last in memory, else as [N, C, values].
/// Either way a kernel can sum for each channel as it goes, and results keep the layout.
class Channels {
 public:
  explicit Channels(const Tensor& x)
      : shape_(x.shape()),
        inner_(shape_.range(2, shape_.size()).numel()),
        are_last_(inner_ == 1 || windows::is_channels_last(x)) {}

  int64_t values() const { return shape_[0] * inner_; }
  ReduceAxis sum() const { return are_last_ ? ReduceAxis::Rows : ReduceAxis::Columns; }

  Tensor enter(const Tensor& x) const {
    if (!x.defined()) return x;
    return are_last_ ? reshape(windows::channels_last(x), {values(), shape_[1]})
                     : reshape(x, {shape_[0], shape_[1], inner_});
  }
  Tensor leave(const Tensor& y) const {
    if (!are_last_) return reshape(y, shape_);
    Shape shape = shape_;
    shape.erase(1);
    shape.push_back(shape_[1]);
    return windows::channels_first(reshape(y, shape));
  }

  /// For a tensor of [C].
  Tensor spread(const Tensor& x) const { return x.defined() ? reshape(x, one_each()) : x; }
  /// Completes what a kernel has summed.
  Tensor total(const Tensor& sums) const { return sum_to(sums, one_each()); }

 private:
  Shape one_each() const { return are_last_ ? Shape{shape_[1]} : Shape{shape_[1], 1}; }

  Shape shape_;
  int64_t inner_;
  bool are_last_;
};

/// In the `compute_type` of the values. The mean is `origin + rest`.
struct Moments {
  Tensor origin;
  Tensor rest;
  Tensor variance;
};

/// Differentiable, through the rest and the variance.
Moments moments_of(const Tensor& x, const Channels& channels) {
  const DType wide = compute_type(x.dtype());
  const auto count = static_cast<double>(channels.values());
  const Formula& first_pass = cached_formula(
      [](DType wide, ReduceAxis sum) {
        return Result{Expr::operand(0).astype(wide), wide, sum};
      },
      wide, channels.sum());
  const Tensor origin = channels.total(apply_map(kOp, first_pass, {x.detach()})[0]) / count;
  const Formula& second_pass = cached_formula(
      [](auto... key) { return distances_and_squares(key...); }, wide, channels.sum());
  const std::vector<Tensor> sums = apply_map(kOp, second_pass, {x, origin});
  const Formula& finish = cached_formula([] {
    const auto [distances, squares, count] = operands<3>();
    return Results{{distances / count}, {squares_about_mean(distances, squares, count) / count}};
  });
  const std::vector<Tensor> moments =
      apply_map(kOp, finish, {channels.total(sums[0]), channels.total(sums[1]), count});
  return {origin, moments[0], moments[1]};
}

/// A channel's results are `(x - origin) * scale + shift`.
struct Affine {
  Tensor scale;
  Operand shift;
};

/// The weight, the bias and the mean's rest may be undefined.
Affine affine_of(const Moments& moments, double eps, const Tensor& weight, const Tensor& bias) {
  const auto make = [](bool has_rest) {
    const auto [variance, eps, weight, bias, rest] = operands<5>();
    const Expr scale = weight / sqrt(variance + eps);
    return has_rest ? Results{{scale}, {bias - rest * scale}} : Results{{scale}};
  };
  const bool has_rest = moments.rest.defined();
  const std::vector<Tensor> results =
      apply_map(kOp, cached_formula(make, has_rest),
                {moments.variance, eps, or_number(weight, 1), has_rest ? or_number(bias, 0) : 0,
                 or_number(moments.rest, 0)});
  return {results[0], has_rest ? Operand(results[1]) : or_number(bias, 0)};
}

/// All that the formulas depend on. Their operands are x, origin, scale, shift and skip, and then
/// the numbers of the activation.
struct Terms {
  DType dtype;
  ActivationForm activation;
  bool shift;
  bool skip;

  bool operator==(const Terms&) const = default;

  static Expr centered() { return Expr::operand(0) - Expr::operand(1); }
  Expr before_activation() const {
    Expr z = centered() * Expr::operand(2);
    if (shift) z = z + Expr::operand(3);
    return skip ? z + Expr::operand(4) : z;
  }
};

Tensor normalize(const Terms& terms, Operands operands) {
  const auto make = [](const Terms& terms) {
    return Result{activate(terms.activation, terms.before_activation(), terms.dtype, 5),
                  terms.dtype};
  };
  return apply_map(kOp, cached_formula(make, terms), operands)[0];
}

/// For operand 5, the result's gradient: the sums of `dz` and of `dz * (x - origin)`, and `dz`
/// itself if there is an activation to pass through.
const Formula& sums_formula(const Terms& terms, ReduceAxis sum) {
  const auto make = [](const Terms& terms, ReduceAxis sum) {
    const DType wide = compute_type(terms.dtype);
    const Expr z = terms.before_activation();
    const Activation named = terms.activation.named;
    const Expr dz = activation_gradient(named, Expr::operand(5), z, activate(named, z));
    Results results = {{dz, wide, sum}, {dz * Terms::centered(), wide, sum}};
    if (named != Activation::None) results.push_back({dz, terms.dtype});
    return results;
  };
  return cached_formula(make, terms, sum);
}

/// Two passes, where the gradient derived through the moments would take five. The inputs are x,
/// weight, bias and skip; those and the moments are saved.
Gradients training_gradients(const Backward& backward, const Channels& channels, const Terms& terms,
                             double eps) {
  const std::span<const Tensor> saved = backward.saved;
  const Tensor &x = saved[0], &weight = saved[1], &bias = saved[2];
  // The saved moments are constants, which a second derivative cannot use.
  const Moments moments =
      autograd::is_tracked(x) ? moments_of(x, channels) : Moments{saved[4], saved[5], saved[6]};
  const auto [scale, shift] = affine_of(moments, eps, weight, bias);
  const std::vector<Tensor> sums =
      apply_map(kOp, sums_formula(terms, channels.sum()),
                {x, moments.origin, scale, shift, or_number(saved[3], 0), backward.grad()});
  const Tensor d_bias = channels.total(sums[0]);
  const Tensor& dz = sums.size() > 2 ? sums[2] : backward.grad();

  const Formula& of_channels = cached_formula([] {
    const auto [d_bias, products, rest, variance, eps, count] = operands<6>();
    const Expr covariance = products - rest * d_bias;
    const Expr slope = covariance / (variance + eps) / count;
    return Results{{d_bias / count - rest * slope}, {slope}, {covariance / sqrt(variance + eps)}};
  });
  const std::vector<Tensor> coefficients =
      apply_map(kOp, of_channels,
                {d_bias, channels.total(sums[1]), moments.rest, moments.variance, eps,
                 static_cast<double>(channels.values())});

  Gradients gradients(4);
  if (backward.wants[0]) {
    const auto make = [](DType dtype) {
      const auto [x, origin, scale, dz, offset, slope] = operands<6>();
      return Result{(dz - offset - (x - origin) * slope) * scale, dtype};
    };
    gradients[0] = apply_map(kOp, cached_formula(make, terms.dtype),
                             {x, moments.origin, scale, dz, coefficients[0], coefficients[1]})[0];
  }
  if (backward.wants[1]) gradients[1] = coefficients[2].astype(weight.dtype());
  if (backward.wants[2]) gradients[2] = d_bias.astype(bias.dtype());
  if (backward.wants[3]) gradients[3] = dz;
  return gradients;
}

void move_towards(const Tensor& running, const Tensor& batch, double factor, double momentum) {
  const auto make = [](DType dtype) {
    const auto [running, batch, kept, taken] = operands<4>();
    return Result{kept * running + taken * batch, dtype};
  };
  write_map(kOp, cached_formula(make, running.dtype()),
            {running, reshape(batch, running.shape()), 1 - momentum, factor * momentum}, {running});
}

void check_arguments(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                     const Tensor& weight, const Tensor& bias, const BatchNormOptions& options) {
  check_floating(kOp, x);
  if (x.ndim() < 2)
    fail<ShapeMismatch>(kOp, "the input is ", x.shape(), "; it must be [N, C, ...]");
  common_device(kOp, {x, running_mean, running_var, weight, bias});
  for (const auto& [name, term] : {std::pair{"running_mean", &running_mean},
                                   {"running_var", &running_var},
                                   {"weight", &weight},
                                   {"bias", &bias}}) {
    if (!term->defined()) continue;
    check_same_shape(kOp, name, *term, {x.shape()[1]});
    check_floating(kOp, *term);
  }
  if (options.skip.defined()) check_alike(kOp, "skip", options.skip, x);
  if (running_mean.defined() != running_var.defined() ||
      (!options.training && !running_mean.defined())) {
    fail<InvalidArgument>(kOp, "give both running_mean and running_var, or in training neither");
  }
  if (autograd::any_tracked({running_mean, running_var}))
    fail<InvalidArgument>(kOp, "a running statistic requires a gradient, but gets none; detach it");
  if (!(options.eps >= 0))
    fail<InvalidArgument>(kOp, "eps is ", options.eps, "; it must be 0 or more");
  if (!options.training) return;
  if (Channels(x).values() == 1) {
    fail<InvalidArgument>(kOp, "the input is ", x.shape(),
                          "; training needs more than one value for each channel");
  }
  if (!running_mean.defined()) return;
  check_writable_tensor(kOp, running_mean);
  check_writable_tensor(kOp, running_var);
}

}  // namespace

Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                  const Tensor& weight, const Tensor& bias, const BatchNormOptions& options) {
  check_arguments(x, running_mean, running_var, weight, bias, options);
  const Channels channels(x);
  const bool measures = options.training && x.size() > 0;
  const Terms terms = {x.dtype(), options.activation.form(), measures || bias.defined(),
                       options.skip.defined()};
  const Tensor values = channels.enter(x), skip = channels.enter(options.skip);
  const Tensor gain = channels.spread(weight), shift = channels.spread(bias);
  const auto normalized = [&](const Moments& moments) {
    const Affine affine = affine_of(moments, options.eps, gain, shift);
    std::vector<Operand> operands = {values, moments.origin, affine.scale, affine.shift,
                                     or_number(skip, 0)};
    const std::vector<Scalar>& numbers = options.activation.numbers();
    operands.insert(operands.end(), numbers.begin(), numbers.end());
    return normalize(terms, operands);
  };
  const DType wide = compute_type(x.dtype());
  if (!measures) {
    // Backward gets copies, so that a training step in between may update the originals.
    const bool copies = autograd::any_tracked({x, weight, bias, options.skip});
    const auto constant = [&](const Tensor& running) {
      if (!running.defined()) return channels.spread(ones({x.shape()[1]}, {wide, x.device()}));
      return channels.spread(copies ? clone(running) : running).astype(wide);
    };
    return channels.leave(normalized({constant(running_mean), {}, constant(running_var)}));
  }

  Moments moments;
  const auto train = [&] {
    moments = moments_of(values, channels);
    Tensor result = normalized(moments);
    if (running_mean.defined() && !is_repeating()) {
      const auto guard = no_grad();
      const auto count = static_cast<double>(channels.values());
      move_towards(running_mean, moments.origin, 1, options.momentum);
      move_towards(running_var, moments.variance, count / (count - 1), options.momentum);
    }
    return result;
  };
  // A function's gradient is derived, through the moments.
  if (!options.activation.named()) return channels.leave(train());
  const Tensor y = [&] {
    const auto guard = no_grad();
    return train();
  }();
  const Tensor kept_skip = options.activation != Activation::None ? skip : Tensor();
  return channels.leave(autograd::record(
      kOp, y, {values, gain, shift, skip},
      {values, gain, shift, kept_skip, moments.origin, moments.rest, moments.variance},
      [channels, terms, eps = options.eps](const Backward& backward) {
        return training_gradients(backward, channels, terms, eps);
      }));
}

ConvWeights fuse_conv_bn_weights(const Tensor& weight, const Tensor& bias,
                                 const Tensor& running_mean, const Tensor& running_var, double eps,
                                 const Tensor& norm_weight, const Tensor& norm_bias) {
  constexpr const char* kFuse = "fuse_conv_bn_weights";
  check_floating(kFuse, weight);
  if (weight.ndim() < 3) {
    fail<ShapeMismatch>(kFuse, "weight is ", weight.shape(),
                        "; it must be [out_channels, channels, kernel_size...]");
  }
  if (!running_mean.defined() || !running_var.defined())
    fail<InvalidArgument>(kFuse, "a norm with no running statistics is no fixed function");
  const int64_t outputs = weight.shape()[0];
  if (bias.defined()) check_same_shape(kFuse, "bias", bias, {outputs});
  // Each is a norm's input whose channels are the convolution's outputs.
  const Tensor row = bias.defined() ? reshape(bias, {1, outputs})
                                    : zeros({1, outputs}, {weight.dtype(), weight.device()});
  const Tensor last = windows::channels_last(weight);
  const Tensor rows = reshape(last, {1, outputs, last.shape().range(1, last.ndim()).numel()});
  const Tensor shifted =
      batch_norm(row, running_mean, running_var, norm_weight, norm_bias, {.eps = eps});
  const Tensor scaled =
      batch_norm(rows, zeros_like(running_mean), running_var, norm_weight, {}, {.eps = eps});
  return {windows::channels_first(reshape(scaled, last.shape())), reshape(shifted, {outputs})};
}

}  // namespace tenfuse
