// Forward reads `x` three times: for the means, for the variances, and to normalise it. Backward
// reads it twice. Every sum is first taken for each channel of each sample.

#include "tenfuse/ops/group_norm.hpp"

#include <algorithm>
#include <utility>

#include "ops/array/moments.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/replay.hpp"
#include "ops/core/sum_to.hpp"
#include "ops/nn/windows.hpp"
#include "tenfuse/ops/batch_norm.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

/// With fewer elements in a sample, a kernel for each costs more than a transposed copy of all.
constexpr int64_t kLeastSampleForOwnKernel = 16384;

/// Each is [N, groups, 1], in the `compute_type`. The mean is `origin + rest`.
struct GroupMoments {
  Tensor origin;
  Tensor rest;
  Tensor variance;
};

/// Values are [N, C, pixels], or [N, pixels, C] if they stay channels-last. What there is one of
/// for each channel is [N, groups, channels of a group].
class Groups {
 public:
  Groups(const char* op, const Tensor& x, int64_t groups, double eps)
      : op_(op),
        shape_(x.shape()),
        channels_{shape_[0], groups, shape_[1] / groups},
        pixels_(shape_.range(2, shape_.size()).numel()),
        dtype_(x.dtype()),
        eps_(eps),
        are_last_(x.device().is_cpu() && windows::is_channels_last(x) && x.size() > 0 &&
                  pixels_ > 1 && shape_[1] * pixels_ >= kLeastSampleForOwnKernel) {}

  Tensor enter(const Tensor& x) const {
    return are_last_ ? reshape(windows::channels_last(x), {shape_[0], pixels_, shape_[1]})
                     : contiguous(reshape(x, {shape_[0], shape_[1], pixels_}));
  }
  Tensor leave(const Tensor& y) const {
    return reshape(are_last_ ? windows::channels_first(y) : y, shape_);
  }
  Tensor parameter(const Tensor& x) const {
    return x.defined() ? reshape(x, channels_.range(1, 3)) : x;
  }

  /// Differentiable, through the rest and the variance.
  GroupMoments moments(const Tensor& x) const {
    const Tensor origin = mean(channel_sums(first_pass, x.detach())[0], 2, true) / pixels_;
    const std::vector<Tensor> sums = channel_sums(distances_and_squares, x, origin);
    const Formula& finish = cached_formula([] {
      const auto [distances, squares, count] = operands<3>();
      return Results{{distances / count}, {squares_about_mean(distances, squares, count) / count}};
    });
    const std::vector<Tensor> moments =
        apply_map(op_, finish, {group_sums(sums[0]), group_sums(sums[1]), count()});
    return {origin, moments[0], moments[1]};
  }

  Tensor normalized(const Tensor& x, const GroupMoments& moments, const Tensor& weight,
                    const Tensor& bias) const {
    const Formula& of_channels = cached_formula([] {
      const auto [rest, variance, eps, weight, bias] = operands<5>();
      const Expr scale = weight / sqrt(variance + eps);
      return Results{{scale}, {bias - rest * scale}};
    });
    const std::vector<Tensor> affine = apply_map(
        op_, of_channels,
        {moments.rest, moments.variance, eps_, unless_absent(weight, 1), unless_absent(bias, 0)});
    const auto make = [](DType dtype) {
      const auto [x, origin, scale, shift] = operands<4>();
      return Result{(x - origin) * scale + shift, dtype};
    };
    return apply_map(op_, cached_formula(make, dtype_),
                     {x, spread(moments.origin), spread(affine[0]), spread(affine[1])})[0];
  }

  /// The inputs are x, weight and bias; those and the moments are saved.
  autograd::Gradients gradients(const autograd::Backward& backward) const {
    const std::span<const Tensor> saved = backward.saved;
    const Tensor &x = saved[0], &weight = saved[1];
    const Tensor grad = are_last_ ? backward.grad() : contiguous(backward.grad());
    // The saved moments are constants, which a second derivative cannot use.
    const auto [origin, rest, variance] =
        autograd::is_tracked(x) ? moments(x) : GroupMoments{saved[3], saved[4], saved[5]};
    const std::vector<Tensor> sums = channel_sums(gradient_sums, x, origin, grad);
    const Formula& of_channels = cached_formula([] {
      const auto [d_bias, products, rest, variance, eps, weight] = operands<6>();
      const Expr root = sqrt(variance + eps), d_weight = (products - rest * d_bias) / root;
      return Results{{d_weight}, {weight / root}, {weight * d_bias}, {weight * d_weight}};
    });
    const std::vector<Tensor> each = apply_map(
        op_, of_channels, {sums[0], sums[1], rest, variance, eps_, unless_absent(weight, 1)});

    autograd::Gradients gradients(3);
    if (backward.wants[0]) {
      const Formula& of_groups = cached_formula([] {
        const auto [biases, weights, rest, variance, eps, count] = operands<6>();
        const Expr slope = weights / (variance + eps) / count;
        return Results{{biases / sqrt(variance + eps) / count - rest * slope}, {slope}};
      });
      const std::vector<Tensor> line =
          apply_map(op_, of_groups,
                    {group_sums(each[2]), group_sums(each[3]), rest, variance, eps_, count()});
      const auto make = [](DType dtype) {
        const auto [x, origin, grad, scale, offset, slope] = operands<6>();
        return Result{grad * scale - offset - (x - origin) * slope, dtype};
      };
      gradients[0] = apply_map(
          op_, cached_formula(make, dtype_),
          {x, spread(origin), grad, spread(each[1]), spread(line[0]), spread(line[1])})[0];
    }
    if (backward.wants[1]) gradients[1] = sum(each[0], 0).astype(weight.dtype());
    if (backward.wants[2]) gradients[2] = sum(sums[0], 0).astype(saved[2].dtype());
    return gradients;
  }

  double count() const { return static_cast<double>(channels_[2] * pixels_); }

 private:
  /// Over the values, the origin and the gradient, or the first of these.
  using Sums = Results (*)(DType wide, ReduceAxis sum);

  static Results first_pass(DType wide, ReduceAxis sum) {
    return {{Expr::operand(0).astype(wide), wide, sum}};
  }
  static Results gradient_sums(DType wide, ReduceAxis sum) {
    const auto [x, origin, grad] = operands<3>();
    return {{grad.astype(wide), wide, sum}, {grad * (x - origin), wide, sum}};
  }
  static Operand unless_absent(const Tensor& x, int number) {
    return x.defined() ? Operand(x) : number;
  }

  /// What there is one of for each channel or group, to stand beside the values.
  Tensor spread(const Tensor& x) const {
    return reshape(broadcast_to(x, channels_),
                   are_last_ ? Shape{shape_[0], 1, shape_[1]} : Shape{shape_[0], shape_[1], 1});
  }
  Tensor group_sums(const Tensor& x) const { return sum_to(x, {channels_[0], channels_[1], 1}); }

  std::vector<Tensor> channel_sums(Sums make, const Tensor& x, const Tensor& origin = {},
                                   const Tensor& grad = {}) const {
    const Formula& formula =
        cached_formula([](Sums make, DType wide, ReduceAxis sum) { return make(wide, sum); }, make,
                       compute_type(dtype_), are_last_ ? ReduceAxis::Rows : ReduceAxis::Columns);
    std::vector<Operand> whole = {x};
    if (origin.defined()) whole.emplace_back(spread(origin));
    if (grad.defined()) whole.emplace_back(grad);
    std::vector<Tensor> sums =
        are_last_ ? by_sample(formula, whole) : apply_map(op_, formula, whole);
    for (Tensor& each : sums) each = reshape(each, channels_);
    return sums;
  }

  /// A map sums over all of its rows, so each sample needs its own.
  std::vector<Tensor> by_sample(const Formula& formula, const std::vector<Operand>& whole) const {
    std::vector<std::vector<Tensor>> parts(formula.results().size());
    std::vector<Operand> sample(whole.size());
    for (int64_t index = 0; index < shape_[0]; ++index) {
      for (size_t i = 0; i < whole.size(); ++i) sample[i] = select(whole[i].tensor(), 0, index);
      const std::vector<Tensor> sums = apply_map(op_, formula, sample);
      for (size_t i = 0; i < sums.size(); ++i) parts[i].push_back(sums[i]);
    }
    std::vector<Tensor> sums(parts.size());
    for (size_t i = 0; i < sums.size(); ++i) sums[i] = concat(parts[i]);
    return sums;
  }

  const char* op_;
  Shape shape_;
  Shape channels_;
  int64_t pixels_;
  DType dtype_;
  double eps_;
  bool are_last_;
};

using NamedTensor = std::pair<const char*, Tensor>;

void check_per_channel(const char* op, const Tensor& x, double eps,
                       std::initializer_list<NamedTensor> terms) {
  check_floating(op, x);
  if (x.ndim() < 2) fail<ShapeMismatch>(op, "the input is ", x.shape(), "; it must be [N, C, ...]");
  if (!(eps >= 0)) fail<InvalidArgument>(op, "eps is ", eps, "; it must be 0 or more");
  for (const auto& [name, term] : terms) {
    if (!term.defined()) continue;
    common_device(op, {x, term});
    check_same_shape(op, name, term, {x.shape()[1]});
    check_floating(op, term);
  }
}

/// Also gives the `moments` that it found.
Tensor normalize_groups(const char* op, const Groups& groups, const Tensor& x, const Tensor& weight,
                        const Tensor& bias, GroupMoments& moments) {
  const Tensor values = groups.enter(x);
  const Tensor gain = groups.parameter(weight), shift = groups.parameter(bias);
  Tensor y;
  {
    const auto guard = no_grad();
    moments = groups.moments(values);
    // With no pixels the moments are NaN, which must not reach the parameters' gradients.
    if (x.size() == 0)
      moments = {moments.origin, zeros_like(moments.rest), ones_like(moments.rest)};
    y = groups.normalized(values, moments, gain, shift);
  }
  return groups.leave(autograd::record(
      op, y, {values, gain, shift},
      {values, gain, shift, moments.origin, moments.rest, moments.variance},
      [groups](const autograd::Backward& backward) { return groups.gradients(backward); }));
}

}  // namespace

Tensor group_norm(const Tensor& x, int64_t num_groups, const Tensor& weight, const Tensor& bias,
                  double eps) {
  constexpr const char* kOp = "group_norm";
  check_per_channel(kOp, x, eps, {{"weight", weight}, {"bias", bias}});
  if (num_groups < 1 || x.shape()[1] % num_groups != 0) {
    fail<InvalidArgument>(kOp, "num_groups is ", num_groups,
                          "; it must be a positive divisor of the ", x.shape()[1],
                          " channels of the input, which is ", x.shape());
  }
  GroupMoments moments;
  return normalize_groups(kOp, Groups(kOp, x, num_groups, eps), x, weight, bias, moments);
}

Tensor instance_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                     const Tensor& weight, const Tensor& bias, const InstanceNormOptions& options) {
  constexpr const char* kOp = "instance_norm";
  check_per_channel(kOp, x, options.eps,
                    {{"running_mean", running_mean},
                     {"running_var", running_var},
                     {"weight", weight},
                     {"bias", bias}});
  const bool tracks = running_mean.defined();
  if (tracks != running_var.defined() || !(tracks || options.use_input_stats)) {
    fail<InvalidArgument>(kOp,
                          "give both running_mean and running_var, or with use_input_stats "
                          "neither");
  }
  if (autograd::any_tracked({running_mean, running_var}))
    fail<InvalidArgument>(kOp, "a running statistic requires a gradient, but gets none; detach it");
  if (!options.use_input_stats)
    return batch_norm(x, running_mean, running_var, weight, bias, {.eps = options.eps});

  const Groups groups(kOp, x, std::max<int64_t>(x.shape()[1], 1), options.eps);
  const double count = groups.count();
  if (count == 1) {
    fail<InvalidArgument>(kOp, "the input is ", x.shape(),
                          "; each channel of a sample needs more than one value");
  }
  if (tracks) {
    check_writable_tensor(kOp, running_mean);
    check_writable_tensor(kOp, running_var);
  }
  GroupMoments moments;
  const Tensor y = normalize_groups(kOp, groups, x, weight, bias, moments);
  if (!tracks || x.size() == 0 || is_repeating()) return y;
  const auto guard = no_grad();
  const auto move = [&](const Tensor& running, const Tensor& each, double factor) {
    const Tensor average = reshape(mean(each, 0), running.shape());
    assign(running, running.astype(compute_type(running.dtype())) * (1 - options.momentum) +
                        average * (factor * options.momentum));
  };
  move(running_mean, moments.origin, 1);
  move(running_var, moments.variance, count / (count - 1));
  return y;
}

}  // namespace tenfuse
