// Convolution, pooling and batch_norm.

#include "tenfuse/ops/convolution.hpp"

#include <nanobind/stl/variant.h>

#include "bindings.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/ops/batch_norm.hpp"
#include "tenfuse/ops/pooling.hpp"

namespace tenfuse::python {

template <>
struct Argument<PerAxis> {
  static constexpr auto kHint = Argument<Shape>::kHint;
  static PerAxis from(const char* op, nb::handle object) { return convert<Shape>(op, object); }
};

template <>
struct Argument<WindowPadding> {
  static constexpr auto kHint = nb::detail::const_name("tenfuse._hints.WindowPadding");

  static WindowPadding from(const char* op, nb::handle object) {
    const auto invalid = [&] {
      return InvalidArgument(std::string(op) + ": padding is " + nb::repr(object).c_str() +
                             "; use \"same\", \"valid\", a number, or for each axis a number or a "
                             "pair (before, after)");
    };
    if (nb::isinstance<nb::str>(object)) {
      const auto name = convert<std::string>(op, object);
      if (name != "same" && name != "valid") throw invalid();
      return name == "same" ? WindowPadding::same() : WindowPadding::valid();
    }
    if (!nb::hasattr(object, "__len__")) return convert<int64_t>(op, object);
    const std::vector<Shape> axes = convert<std::vector<Shape>>(op, object);
    Shape before, after;
    for (const Shape& sides : axes) {
      if (axes.size() > 2 || sides.empty() || sides.size() > 2) throw invalid();
      before.push_back(sides[0]);
      after.push_back(sides[-1]);
    }
    return WindowPadding::sides(before, after);
  }
};

/// For each axis a count, or nothing to keep its size.
struct OutputSize {
  std::vector<std::optional<int64_t>> each;
};

template <>
struct Argument<OutputSize> {
  static constexpr auto kHint =
      nb::detail::const_name("int | collections.abc.Sequence[int | None]");
  static OutputSize from(const char* op, nb::handle object) {
    if (!nb::hasattr(object, "__len__")) return {{convert<int64_t>(op, object)}};
    return {convert<decltype(OutputSize::each)>(op, object)};
  }
};

namespace {

template <auto Convolve>
Tensor convolve(const Tensor& x, const Tensor& weight, const Tensor& bias, const PerAxis& stride,
                const WindowPadding& padding, const PerAxis& dilation, int64_t groups,
                const ActivationFunction& activation, const Tensor& skip, const Tensor& residual) {
  return Convolve(x, weight, bias, {stride, padding, dilation, groups, activation, skip, residual});
}

template <auto Convolve>
Tensor convolve_transposed(const Tensor& x, const Tensor& weight, const Tensor& bias,
                           const PerAxis& stride, const PerAxis& padding,
                           const PerAxis& output_padding, int64_t groups, const PerAxis& dilation,
                           const ActivationFunction& activation, const Tensor& skip,
                           const Tensor& residual) {
  return Convolve(x, weight, bias,
                  {stride, padding, output_padding, groups, dilation, activation, skip, residual});
}

using ValuesAndIndices = std::tuple<Tensor, Tensor>;

ValuesAndIndices max_pool_with_indices(const Tensor& x, const PerAxis& kernel_size,
                                       const std::optional<PerAxis>& stride,
                                       const WindowPadding& padding, const PerAxis& dilation,
                                       bool ceil_mode) {
  const auto [values, indices] = max_pool2d_with_indices(
      x, kernel_size, {stride.value_or(PerAxis()), padding, dilation, ceil_mode});
  return {values, indices};
}

std::variant<Tensor, ValuesAndIndices> max_pool(const Tensor& x, const PerAxis& kernel_size,
                                                const std::optional<PerAxis>& stride,
                                                const WindowPadding& padding,
                                                const PerAxis& dilation, bool ceil_mode,
                                                bool return_indices) {
  if (return_indices)
    return max_pool_with_indices(x, kernel_size, stride, padding, dilation, ceil_mode);
  return max_pool2d(x, kernel_size, {stride.value_or(PerAxis()), padding, dilation, ceil_mode});
}

Tensor adaptive_pool(const Tensor& x, const OutputSize& output_size) {
  Shape counts;
  for (const std::optional<int64_t>& count : output_size.each) {
    const bool has_axis = x.defined() && x.ndim() >= 2 && counts.size() < 2;
    counts.push_back(count.value_or(has_axis ? x.shape()[counts.size() - 2] : 1));
  }
  return adaptive_avg_pool2d(x, counts);
}

Tensor avg_pool(const Tensor& x, const PerAxis& kernel_size, const std::optional<PerAxis>& stride,
                const WindowPadding& padding, bool ceil_mode, bool count_include_pad,
                std::optional<int64_t> divisor_override, const PerAxis& dilation) {
  return avg_pool2d(x, kernel_size,
                    {stride.value_or(PerAxis()), padding, ceil_mode, count_include_pad,
                     divisor_override, dilation});
}

Tensor normalize_batch(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                       const Tensor& weight, const Tensor& bias, bool training, double momentum,
                       double eps, const ActivationFunction& activation, const Tensor& skip) {
  return batch_norm(x, running_mean, running_var, weight, bias,
                    {training, momentum, eps, activation, skip});
}

std::tuple<Tensor, Tensor> fuse_weights(const Tensor& weight, const Tensor& bias,
                                        const Tensor& running_mean, const Tensor& running_var,
                                        double eps, const Tensor& norm_weight,
                                        const Tensor& norm_bias) {
  const ConvWeights fused =
      fuse_conv_bn_weights(weight, bias, running_mean, running_var, eps, norm_weight, norm_bias);
  return {fused.weight, fused.bias};
}

}  // namespace

void bind_convolution(nb::module_& module) {
  const auto define_convolution = [&](const char* op, auto function, const char* doc) {
    define(module, op, function, "x"_a, "weight"_a, "bias"_a = nb::none(), "stride"_a = 1,
           "padding"_a = 0, "dilation"_a = 1, "groups"_a = 1, nb::kw_only(),
           "activation"_a = "none", "skip"_a = nb::none(), "residual"_a = nb::none(), doc);
  };
  define_convolution(
      "conv2d", &convolve<conv2d>,
      "`activation(convolution + bias + skip) + residual`, rounded once. `x` is [N, C, H, W] or\n"
      "[C, H, W], and `weight` is [out_channels, C / groups, height, width]. `padding` is a\n"
      "number, (h, w), ((top, bottom), (left, right)), \"same\" or \"valid\". The result's memory\n"
      "has the channels last.");
  define_convolution("conv1d", &convolve<conv1d>,
                     "As `conv2d`, for an `x` of [N, C, L] or [C, L] and a `weight` of\n"
                     "[out_channels, C / groups, length]. Unequal padding is [(left, right)].");
  const auto define_transposed = [&](const char* op, auto function, const char* doc) {
    define(module, op, function, "x"_a, "weight"_a, "bias"_a = nb::none(), "stride"_a = 1,
           "padding"_a = 0, "output_padding"_a = 0, "groups"_a = 1, "dilation"_a = 1, nb::kw_only(),
           "activation"_a = "none", "skip"_a = nb::none(), "residual"_a = nb::none(), doc);
  };
  define_transposed(
      "conv_transpose2d", &convolve_transposed<conv_transpose2d>,
      "The gradient of `conv2d`'s input, were `x` that of its result, through its epilogue.\n"
      "`weight` is [C, out_channels / groups, height, width]. `padding` is taken off both ends of\n"
      "each axis, and `output_padding` added to its end. The result has the channels last.");
  define_transposed("conv_transpose1d", &convolve_transposed<conv_transpose1d>,
                    "As `conv_transpose2d`, for an `x` of [N, C, L] or [C, L].");

  define(module, "max_pool2d", &max_pool, "x"_a, "kernel_size"_a, "stride"_a = nb::none(),
         "padding"_a = 0, "dilation"_a = 1, "ceil_mode"_a = false, "return_indices"_a = false,
         "The largest element of each window of [N, C, H, W] or [C, H, W]. `stride` defaults to\n"
         "`kernel_size`, and `padding` is as for `conv2d`. NaN wins. The gradient goes to a\n"
         "window's last NaN, else to the first of its largest elements.");
  define(module, "max_pool2d_with_indices", &max_pool_with_indices, "x"_a, "kernel_size"_a,
         "stride"_a = nb::none(), "padding"_a = 0, "dilation"_a = 1, "ceil_mode"_a = false,
         "`max_pool2d`, and the int64 `row * W + column` of each maximum.");
  define(module, "avg_pool2d", &avg_pool, "x"_a, "kernel_size"_a, "stride"_a = nb::none(),
         "padding"_a = 0, "ceil_mode"_a = false, "count_include_pad"_a = true,
         "divisor_override"_a = nb::none(), nb::kw_only(), "dilation"_a = 1,
         "The mean of each window of [N, C, H, W] or [C, H, W]. `stride` defaults to\n"
         "`kernel_size`, and `padding` is as for `conv2d`.");
  define(
      module, "adaptive_avg_pool2d", &adaptive_pool, "x"_a, "output_size"_a,
      "Means over `output_size` windows that cover each of the last two axes. None keeps a size.");
  define(module, "batch_norm", &normalize_batch, "x"_a, "running_mean"_a.none(),
         "running_var"_a.none(), "weight"_a = nb::none(), "bias"_a = nb::none(),
         "training"_a = false, "momentum"_a = 0.1, "eps"_a = 1e-5, nb::kw_only(),
         "activation"_a = "none", "skip"_a = nb::none(),
         "`activation((x - mean) / sqrt(var + eps) * weight + bias + skip)` for each channel of\n"
         "[N, C, ...]. In training it uses the batch's statistics, and moves the running ones, if\n"
         "given, towards them in place.");
  define(module, "fuse_conv_bn_weights", &fuse_weights, "weight"_a, "bias"_a.none(),
         "running_mean"_a.none(), "running_var"_a.none(), "eps"_a, "norm_weight"_a.none(),
         "norm_bias"_a.none(),
         "The weight and bias of one convolution that equals a convolution followed by\n"
         "`batch_norm` with these running statistics. The new weight is channels-last in memory.");
}

}  // namespace tenfuse::python
