// Group norms, resizing, GLU, similarities, and the losses of differences and of likelihoods.

#include "bindings.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/ops/glu.hpp"
#include "tenfuse/ops/group_norm.hpp"
#include "tenfuse/ops/interpolate.hpp"
#include "tenfuse/ops/likelihood_loss.hpp"
#include "tenfuse/ops/regression_loss.hpp"
#include "tenfuse/ops/similarity.hpp"

namespace tenfuse::python {

/// One number or several.
struct Factors {
  std::vector<double> each;
};

template <>
struct Argument<Factors> {
  static constexpr auto kHint = nb::detail::const_name("float | collections.abc.Sequence[float]");
  static Factors from(const char* op, nb::handle object) {
    if (object.is_none()) return {};
    if (!nb::hasattr(object, "__len__")) return {{convert<double>(op, object)}};
    return {convert<std::vector<double>>(op, object)};
  }
};

namespace {

InterpolateMode interpolate_mode(const std::string& name) {
  if (name == "nearest") return InterpolateMode::Nearest;
  if (name == "nearest-exact") return InterpolateMode::NearestExact;
  if (name == "linear") return InterpolateMode::Linear;
  if (name == "bilinear") return InterpolateMode::Bilinear;
  if (name == "trilinear") return InterpolateMode::Trilinear;
  if (name == "bicubic") return InterpolateMode::Bicubic;
  throw InvalidArgument("interpolate: there is no mode \"" + name +
                        "\"; use nearest, nearest-exact, linear, bilinear, trilinear or bicubic");
}

Tensor resize(const Tensor& x, const std::optional<Shape>& size, const Factors& scale_factor,
              const std::string& mode, std::optional<bool> align_corners,
              std::optional<bool> recompute_scale_factor, bool antialias) {
  return interpolate(
      x, {size.value_or(Shape()), scale_factor.each, interpolate_mode(mode),
          align_corners.value_or(false), recompute_scale_factor.value_or(false), antialias});
}

Tensor normalize_instances(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                           const Tensor& weight, const Tensor& bias, bool use_input_stats,
                           double momentum, double eps) {
  return instance_norm(x, running_mean, running_var, weight, bias,
                       {use_input_stats, momentum, eps});
}

Tensor likelihood_loss(const Tensor& x, const Tensor& target, Reduction reduction,
                       const Tensor& weight, int64_t ignore_index) {
  return nll_loss(x, target, {reduction, weight, ignore_index});
}

Tensor divergence(const Tensor& x, const Tensor& target, const std::string& reduction,
                  bool log_target) {
  KlDivOptions options{.batch_mean = reduction == "batchmean", .log_target = log_target};
  if (reduction == "none" || reduction == "sum") {
    options.reduction = reduction == "sum" ? Reduction::Sum : Reduction::None;
  } else if (reduction != "mean" && !options.batch_mean) {
    throw InvalidArgument("kl_div: there is no reduction \"" + reduction +
                          "\"; use none, mean, batchmean or sum");
  }
  return kl_div(x, target, options);
}

void bind_more_losses(nb::module_& module) {
  const auto loss = [&](const char* op, auto function, const auto&... rest) {
    define(module, op, function, "x"_a, "target"_a, "reduction"_a = "mean", rest...);
  };
  loss("l1_loss", &l1_loss, "weight"_a = nb::none(),
       "`abs(x - target)`, otherwise as `mse_loss`. A mean divides by the sum of any `weight`.");
  loss("huber_loss", &huber_loss, "delta"_a = 1.0, "weight"_a = nb::none(),
       "For `d = abs(x - target)`, `d ** 2 / 2` below `delta`, and `delta * (d - delta / 2)` from\n"
       "there on, times any `weight`; otherwise as `mse_loss`.");
  loss("smooth_l1_loss", &smooth_l1_loss, "beta"_a = 1.0,
       "`huber_loss` with a delta of `beta`, divided by that. With 0 it is `l1_loss`.");
  loss("nll_loss", &likelihood_loss, nb::kw_only(), "weight"_a = nb::none(),
       "ignore_index"_a = -100,
       "`-x[target]`, for log-probabilities `x`; otherwise as `cross_entropy`.");
  loss(
      "kl_div", &divergence, "log_target"_a = false,
      "`target * (log(target) - x)`, for log-probabilities `x`; 0 where `target` is. With\n"
      "`log_target`, that holds logarithms too. A `reduction` of \"batchmean\" divides the sum by\n"
      "the size of the first axis, which gives the mean divergence.");
}

}  // namespace

void bind_layers(nb::module_& module) {
  define(module, "group_norm", &group_norm, "x"_a, "num_groups"_a, "weight"_a = nb::none(),
         "bias"_a = nb::none(), "eps"_a = 1e-5,
         "`(x - mean) / sqrt(variance + eps) * weight + bias` for [N, C, ...], with the moments\n"
         "of each sample's `num_groups` runs of channels. `weight` and `bias` are [C].");
  define(module, "instance_norm", &normalize_instances, "x"_a, "running_mean"_a = nb::none(),
         "running_var"_a = nb::none(), "weight"_a = nb::none(), "bias"_a = nb::none(),
         "use_input_stats"_a = true, "momentum"_a = 0.1, "eps"_a = 1e-5,
         "`group_norm` with a group for each channel. Running statistics, if given, move in place\n"
         "towards the batch's; without `use_input_stats` they serve instead.");
  define(
      module, "interpolate", &resize, "x"_a, "size"_a = nb::none(), "scale_factor"_a = nb::none(),
      "mode"_a = "nearest", "align_corners"_a = nb::none(), "recompute_scale_factor"_a = nb::none(),
      "antialias"_a = false,
      "[N, C, ...] with its spatial axes resized to `size`, or by `scale_factor`, as in PyTorch.\n"
      "`mode` is \"nearest\", \"nearest-exact\", \"linear\", \"bilinear\", \"trilinear\" or "
      "\"bicubic\".");
  define(module, "glu", &glu, "x"_a, "axis"_a = -1,
         "`a * sigmoid(b)`, for the first and second half of `x` along `axis`.");
  define(module, "normalize", &tenfuse::normalize, "x"_a, "p"_a = 2.0, "axis"_a = 1,
         "eps"_a = 1e-12,
         "`x / max(norm, eps)`, with the `p`-norm along `axis`. `p` is positive, or `inf`.");
  define(
      module, "cosine_similarity", &cosine_similarity, "x1"_a, "x2"_a, "axis"_a = 1, "eps"_a = 1e-8,
      "The dot product along `axis` of the two, broadcast, over their norms, each at least `eps`.");
  bind_more_losses(module);
}

}  // namespace tenfuse::python
