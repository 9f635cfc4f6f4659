// Every mode is separable, so the axes are resampled one after another.

#include "tenfuse/ops/interpolate.hpp"

#include <algorithm>
#include <cmath>
#include <memory>

#include "autograd/tape.hpp"
#include "ops/core/check.hpp"
#include "ops/nn/resampling.hpp"
#include "ops/nn/windows.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

constexpr const char* kInterpolate = "interpolate";
/// The host lists the taps of each output of an axis.
constexpr int64_t kLongestAxis = int64_t{1} << 28;

bool is_nearest(InterpolateMode mode) {
  return mode == InterpolateMode::Nearest || mode == InterpolateMode::NearestExact;
}

/// Keys' cubic convolution kernel. PyTorch's parameter is another with antialiasing.
double cubic_weight(double distance, double a = -0.75) {
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return distance < 2 ? a * (distance - 1) * (distance - 2) * (distance - 2) : 0;
}

/// The filter widens with the spacing. What of it lies inside the axis is scaled to a sum of 1.
Resampling antialiased(int64_t inputs, int64_t outputs, double spacing, bool is_cubic) {
  Resampling map(inputs);
  const double stretch = std::max(spacing, 1.0), reach = is_cubic ? 2 * stretch : stretch;
  for (int64_t output = 0; output < outputs; ++output) {
    const double centre = (static_cast<double>(output) + 0.5) * spacing;
    const auto weight_of = [&](int64_t input) {
      const double distance = std::fabs(static_cast<double>(input) + 0.5 - centre) / stretch;
      return is_cubic ? cubic_weight(distance, -0.5) : std::max(1 - distance, 0.0);
    };
    const int64_t first = std::max<int64_t>(std::llround(centre - reach), 0);
    const int64_t end = std::min<int64_t>(std::llround(centre + reach), inputs);
    double total = 0;
    for (int64_t input = first; input < end; ++input) total += weight_of(input);
    for (int64_t input = first; input < end; ++input)
      map.add_tap(input, total == 0 ? 0 : weight_of(input) / total);
    map.end_output();
  }
  return map;
}

/// Outputs lie `spacing` inputs apart.
Resampling resampling_for(int64_t inputs, int64_t outputs, double spacing,
                          const InterpolateOptions& options) {
  if (options.antialias)
    return antialiased(inputs, outputs, spacing, options.mode == InterpolateMode::Bicubic);
  Resampling map(inputs);
  const auto add = [&](double index, double weight) {
    map.add_tap(std::clamp<int64_t>(static_cast<int64_t>(index), 0, inputs - 1), weight);
  };
  for (int64_t output = 0; output < outputs; ++output) {
    const auto place = static_cast<double>(output);
    const double source = options.align_corners ? place * spacing : (place + 0.5) * spacing - 0.5;
    const double left = std::floor(source), fraction = source - left;
    if (is_nearest(options.mode)) {
      const double edge = options.mode == InterpolateMode::Nearest ? place : place + 0.5;
      // On the border between two inputs, PyTorch's choice follows from rounding to float32. That
      // is too coarse for a long axis.
      const double rounded = static_cast<float>(edge) * static_cast<float>(spacing);
      add(std::floor(std::max(inputs, outputs) < 1 << 20 ? rounded : edge * spacing), 1);
    } else if (options.mode == InterpolateMode::Bicubic) {
      for (int tap = -1; tap <= 2; ++tap) add(left + tap, cubic_weight(std::fabs(tap - fraction)));
    } else {
      add(left, 1 - fraction);
      add(left + 1, fraction);
    }
    map.end_output();
  }
  return map;
}

/// One for each axis from `first_axis` on.
using Resamplings = std::shared_ptr<const std::vector<Resampling>>;

/// One copy for all axes, of pixels whose channels are last.
Tensor repeated_pixels(const Tensor& x, const std::vector<Resampling>& maps) {
  Shape once = {x.shape()[0]}, often = once, shape = once;
  for (const Resampling& map : maps) {
    for (const int64_t size : {map.inputs(), int64_t{1}}) once.push_back(size);
    for (const int64_t size : {map.inputs(), map.outputs() / map.inputs()}) often.push_back(size);
    shape.push_back(map.outputs());
  }
  for (Shape* each : {&once, &often, &shape}) each->push_back(x.shape()[-1]);
  return reshape(clone(broadcast_to(reshape(x, once), often)), shape);
}

Tensor axis_by_axis(const Tensor& x, int64_t first_axis, const std::vector<Resampling>& maps) {
  const auto guard = no_grad();
  const int64_t count = std::ssize(maps);
  if (first_axis == 1 && 2 * count + 2 <= kMaxRank &&
      std::ranges::all_of(maps, &Resampling::only_repeats))
    return repeated_pixels(x, maps);
  // The last axis, whose taps are not whole runs of memory, comes where the tensor is smallest.
  const bool grows = maps.back().outputs() > maps.back().inputs();
  Tensor y = x;
  for (int64_t step = 0; step < count; ++step) {
    const int64_t index = grows ? count - 1 - step : step;
    const DType kept = maps[index].only_copies() ? y.dtype() : compute_type(x.dtype());
    y = maps[index].apply(kInterpolate, y, first_axis + index,
                          step == count - 1 ? x.dtype() : kept);
  }
  return y;
}

Tensor resampled(const Tensor& x, int64_t first_axis, const Resamplings& maps) {
  return autograd::record(
      kInterpolate, axis_by_axis(x, first_axis, *maps), {x}, {},
      [first_axis, maps](const autograd::Backward& backward) {
        auto transposed = std::make_shared<std::vector<Resampling>>();
        for (const Resampling& map : *maps) transposed->push_back(map.transposed());
        return autograd::Gradients{resampled(backward.grad(), first_axis, transposed)};
      });
}

void check_mode(const Tensor& x, const InterpolateOptions& options) {
  check_defined(kInterpolate, {x});
  const InterpolateMode mode = options.mode;
  const int64_t axes = x.ndim() - 2;
  const int64_t wanted = is_nearest(mode)                     ? std::max<int64_t>(axes, 1)
                         : mode == InterpolateMode::Linear    ? 1
                         : mode == InterpolateMode::Trilinear ? 3
                                                              : 2;
  if (axes != wanted) {
    fail<ShapeMismatch>(kInterpolate, "the input is ", x.shape(), "; this mode needs ", wanted,
                        wanted == 1 ? " axis" : " axes", " after N and C");
  }
  if (x.shape().range(2, x.ndim()).numel() == 0)
    fail<ShapeMismatch>(kInterpolate, "the input is ", x.shape(), "; a spatial axis is empty");
  if (!is_nearest(mode)) check_floating(kInterpolate, x);
  if (is_nearest(mode) && options.align_corners)
    fail<InvalidArgument>(kInterpolate, "the nearest modes cannot align corners");
  if (is_nearest(mode) && options.antialias)
    fail<InvalidArgument>(kInterpolate, "the nearest modes cannot antialias");
  const int64_t given = options.size.size() + std::ssize(options.scale_factor);
  if (options.size.empty() == options.scale_factor.empty() || (given != 1 && given != axes)) {
    fail<InvalidArgument>(kInterpolate, "give either size or scale_factor: one number, or one for ",
                          "each spatial axis of ", x.shape());
  }
}

}  // namespace

Tensor interpolate(const Tensor& x, const InterpolateOptions& options) {
  check_mode(x, options);
  const bool has_size = !options.size.empty();
  auto maps = std::make_shared<std::vector<Resampling>>();
  for (int64_t axis = 0; axis < x.ndim() - 2; ++axis) {
    const auto of_axis = [&](const auto& list) {
      return static_cast<double>(list[list.size() == 1 ? 0 : axis]);
    };
    const auto inputs = static_cast<double>(x.shape()[axis + 2]);
    const double outputs =
        has_size ? of_axis(options.size) : std::floor(inputs * of_axis(options.scale_factor));
    if (!(outputs >= 1 && std::max(inputs, outputs) <= kLongestAxis)) {
      fail<InvalidArgument>(kInterpolate, "axis ", axis + 2, " of ", x.shape(), " would get size ",
                            outputs, "; both sizes must be from 1 to ", kLongestAxis);
    }
    // As in PyTorch, only the plain cubic mode resamples an axis that keeps its size.
    const bool resamples =
        outputs != inputs || (options.mode == InterpolateMode::Bicubic && !options.antialias);
    const bool uses_factor = !has_size && !options.recompute_scale_factor && resamples;
    const double spacing = options.align_corners ? (outputs > 1 ? (inputs - 1) / (outputs - 1) : 0)
                           : uses_factor         ? 1 / of_axis(options.scale_factor)
                                                 : inputs / outputs;
    maps->push_back(
        resampling_for(x.shape()[axis + 2], static_cast<int64_t>(outputs), spacing, options));
  }
  if (!windows::is_channels_last(x) || x.is_contiguous()) return resampled(x, 2, maps);
  return windows::channels_first(resampled(windows::channels_last(x), 1, maps));
}

}  // namespace tenfuse
