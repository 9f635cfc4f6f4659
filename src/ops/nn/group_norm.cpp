// Forward, one pass finds each group's moments, and a map applies each channel's weight. That pass
// is the kernel of `layer_norm`, or a map whose sums are first taken for each channel of each
// sample.

#include "tenfuse/ops/group_norm.hpp"

#include <algorithm>
#include <utility>

#include "backend/dispatch.hpp"
#include "core/arithmetic.hpp"
#include "ops/array/moments.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/replay.hpp"
#include "ops/core/sum_to.hpp"
#include "ops/nn/or_number.hpp"
#include "ops/nn/windows.hpp"
#include "tenfuse/ops/batch_norm.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/norm.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

/// With fewer elements in a sample, a kernel for each costs more than a transposed copy of all.
constexpr int64_t kLeastSampleForOwnKernel = 16384;
/// The origin is the mean of one part of the pixels in so many. That lies within 4 deviations of
/// the whole's, so little cancels in the variance about it.
constexpr int64_t kPartsForOrigin = 16;
constexpr int64_t kLongRow = 256;
constexpr int64_t kLeastForOneWrite = 1 << 18;

/// Each is [N, groups, 1], in the `compute_type`. The mean is `origin + rest`, and `scale` is `1 /
/// sqrt(variance + eps)`.
struct GroupMoments {
  Tensor origin;
  Tensor rest;
  Tensor scale;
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

  /// Whether a group is a row of `layer_norm`, whose kernels then serve both ways.
  bool are_rows() const { return !are_last_ && shape_.numel() > 0; }
  Shape rows() const { return {channels_[0] * channels_[1], channels_[2] * pixels_}; }

  /// Nothing is recorded, so call it with gradients off.
  std::pair<Tensor, GroupMoments> forward(const Tensor& x, const Tensor& weight,
                                          const Tensor& bias) const {
    const Tensor y = empty_like(x);
    // On the CPU, writing the values twice costs more than the further launches of `moments`.
    const bool standardizes = are_rows() && !(x.device().is_cpu() && dtype_ == DType::Float32 &&
                                              pixels_ >= kLongRow && x.size() >= kLeastForOneWrite);
    const GroupMoments found = standardizes ? standardize(x, y) : moments(x);
    const Operand gain = or_number(weight, 1), shift = or_number(bias, 0);
    // In half precision, the standardized values are already rounded.
    if (standardizes && dtype_ == compute_type(dtype_)) {
      const auto make = [](DType dtype) {
        const auto [unit, weight, bias] = operands<3>();
        return Result{unit * weight + bias, dtype};
      };
      const auto column = [&](const Operand& each) {
        return each.is_tensor() ? reshape(each.tensor(), {shape_[1], 1}) : each;
      };
      write_map(op_, cached_formula(make, dtype_), {y, column(gain), column(shift)}, {y});
      return {y, found};
    }
    const auto of_channels = [](DType wide) {
      const auto [origin, rest, scale, weight, bias] = operands<5>();
      return Results{
          {origin, wide}, {weight * scale, wide}, {bias - rest * (weight * scale), wide}};
    };
    const std::vector<Tensor> each =
        apply_map(op_, cached_formula(of_channels, compute_type(dtype_)),
                  {broadcast_to(found.origin, channels_), found.rest, found.scale, gain, shift});
    const auto make = [](DType dtype) {
      const auto [x, origin, scale, shift] = operands<4>();
      return Result{(x - origin) * scale + shift, dtype};
    };
    write_map(op_, cached_formula(make, dtype_),
              {x, spread(each[0]), spread(each[1]), spread(each[2])}, {y});
    return {y, found};
  }

  /// The inputs are x, weight and bias; those and the moments are saved.
  autograd::Gradients gradients(const autograd::Backward& backward) const {
    const std::span<const Tensor> saved = backward.saved;
    const Tensor &x = saved[0], &weight = saved[1];
    const Tensor grad = are_last_ ? backward.grad() : contiguous(backward.grad());
    // The saved moments are constants, which a second derivative cannot use.
    const auto [group_origin, rest, scale] =
        autograd::is_tracked(x) ? moments(x) : GroupMoments{saved[3], saved[4], saved[5]};
    const Tensor origin = contiguous(broadcast_to(group_origin, channels_));
    const std::vector<Tensor> sums = channel_sums(gradient_sums, x, origin, grad);
    const Formula& of_channels = cached_formula([] {
      const auto [d_bias, products, rest, scale, weight] = operands<5>();
      const Expr d_weight = (products - rest * d_bias) * scale;
      return Results{{d_weight}, {weight * scale}, {weight * d_bias}, {weight * d_weight}};
    });
    const std::vector<Tensor> each =
        apply_map(op_, of_channels, {sums[0], sums[1], rest, scale, or_number(weight, 1)});

    autograd::Gradients gradients(3);
    if (backward.wants[0]) {
      const Formula& of_groups = cached_formula([] {
        const auto [biases, weights, rest, scale, count] = operands<5>();
        const Expr slope = weights * scale * scale / count;
        return Results{{biases * scale / count - rest * slope}, {slope}};
      });
      const std::vector<Tensor> line = apply_map(op_, of_groups,
                                                 {group_sums(each[2]), group_sums(each[3]),
                                                  broadcast_to(rest, channels_), scale, count()});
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
  /// Differentiable, through the rest and the scale.
  GroupMoments moments(const Tensor& x) const {
    const int64_t some = ceil_div(pixels_, kPartsForOrigin);
    const Tensor part = slice(x.detach(), are_last_ ? 1 : 2, 0, some);
    const Tensor origin =
        group_sums(channel_sums(first_pass, part)[0]) / static_cast<double>(channels_[2] * some);
    // With no elements, NaN must not reach the parameters' gradients.
    if (x.size() == 0) return {origin, zeros_like(origin), ones_like(origin)};
    const std::vector<Tensor> sums = channel_sums(distances_and_squares, x, origin);
    const Formula& finish = cached_formula([] {
      const auto [distances, squares, count, eps] = operands<4>();
      const Expr variance = squares_about_mean(distances, squares, count) / count;
      return Results{{distances / count}, {1 / sqrt(variance + eps)}};
    });
    const std::vector<Tensor> moments =
        apply_map(op_, finish, {group_sums(sums[0]), group_sums(sums[1]), count(), eps_});
    return {origin, moments[0], moments[1]};
  }

  /// Writes `(x - mean) * scale` to `y`.
  GroupMoments standardize(const Tensor& x, const Tensor& y) const {
    const Tensor statistics =
        empty({channels_[0], channels_[1], 3}, {compute_type(dtype_), x.device()});
    const auto as_rows = [&](const Tensor& whole) {
      const int64_t extent = whole.size() / rows()[0];
      return View{whole.storage().get(),
                  whole.byte_offset(),
                  whole.dtype(),
                  {rows()[0], extent},
                  {extent, 1}};
    };
    dispatch(NormDesc{
        .input = as_rows(x), .output = as_rows(y), .statistics = as_rows(statistics), .eps = eps_});
    return {slice(statistics, 2, 0, 1), slice(statistics, 2, 2, 3), slice(statistics, 2, 1, 2)};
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
    std::vector<Operand> whole;
    for (const Tensor& each : {x, origin.defined() ? spread(origin) : origin, grad}) {
      if (each.defined()) whole.emplace_back(each);
    }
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

/// Also gives the `moments` that it found, if there is a place for them.
Tensor normalize_groups(const char* op, const Groups& groups, const Tensor& x, const Tensor& weight,
                        const Tensor& bias, double eps, GroupMoments* moments = nullptr) {
  if (groups.are_rows() && !weight.defined() && !bias.defined() && moments == nullptr)
    return reshape(layer_norm(reshape(x, groups.rows()), {groups.rows()[1]}, {}, {}, eps),
                   x.shape());
  const Tensor values = groups.enter(x);
  const Tensor gain = groups.parameter(weight), shift = groups.parameter(bias);
  const auto [y, found] = [&] {
    const auto guard = no_grad();
    return groups.forward(values, gain, shift);
  }();
  if (moments != nullptr) *moments = found;
  return groups.leave(autograd::record(
      op, y, {values, gain, shift}, {values, gain, shift, found.origin, found.rest, found.scale},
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
  return normalize_groups(kOp, Groups(kOp, x, num_groups, eps), x, weight, bias, eps);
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
  const Tensor y =
      normalize_groups(kOp, groups, x, weight, bias, options.eps, tracks ? &moments : nullptr);
  if (!tracks || x.size() == 0 || is_repeating()) return y;
  const auto guard = no_grad();
  const auto move = [&](const Tensor& running, const Tensor& each, double factor) {
    const Tensor average = reshape(mean(each, 0), running.shape());
    assign(running, running.astype(compute_type(running.dtype())) * (1 - options.momentum) +
                        average * (factor * options.momentum));
  };
  move(running_mean, moments.origin + moments.rest, 1);
  move(running_var, relu(1 / (moments.scale * moments.scale) - options.eps), count / (count - 1));
  return y;
}

}  // namespace tenfuse
