#include "ops/nn/windows.hpp"

#include <algorithm>
#include <limits>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::windows {
namespace {

constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();

void pad_to_same_size(Slide& slide) {
  const int64_t reach = (ceil_div(slide.size, slide.stride) - 1) * slide.stride + slide.span();
  const int64_t total = std::max<int64_t>(reach - slide.size, 0);
  slide.before = total / 2;
  slide.after = total - slide.before;
}

/// Below 1 if no window fits.
int64_t count_windows(const Slide& slide, bool ceil_mode) {
  const int64_t room =
      slide.size - slide.span() + slide.before + slide.after + (ceil_mode ? slide.stride - 1 : 0);
  if (room < 0) return 0;
  const int64_t count = room / slide.stride + 1;
  return ceil_mode && slide.position(count - 1, 0) >= slide.size ? count - 1 : count;
}

Tensor with_axis_moved(const Tensor& x, int64_t from, int64_t to) {
  Shape axes;
  for (int64_t axis = 0; axis < x.ndim(); ++axis) {
    if (axis != from) axes.push_back(axis);
  }
  axes.insert(to, from);
  return permute_dims(x, axes);
}

}  // namespace

Shape for_each_axis(const char* op, const char* name, const PerAxis& given, int64_t axes,
                    int64_t least) {
  const Shape& values = given.values;
  if (values.size() != 1 && values.size() != axes) {
    fail<InvalidArgument>(op, name, " is ", values, "; give one number",
                          axes > 1 ? ", or one for each of the two axes" : "");
  }
  for (const int64_t value : values) {
    if (value < least || value > kLargest)
      fail<InvalidArgument>(op, name, " is ", value, "; it must be from ", least, " to ", kLargest);
  }
  return values.size() == axes ? values : Shape::filled(axes, values[0]);
}

std::array<Slide, 2> plan_slides(const char* op, const Shape& shape, int64_t axes,
                                 const SlideArguments& arguments) {
  const Shape taps = for_each_axis(op, "the kernel's size", arguments.kernel_size, axes, 1);
  const Shape stride = for_each_axis(op, "stride", arguments.stride, axes, 1);
  const Shape dilation = for_each_axis(op, "dilation", arguments.dilation, axes, 1);
  const Shape before = for_each_axis(op, "padding", arguments.padding.before, axes, 0);
  const Shape after = for_each_axis(op, "padding", arguments.padding.after, axes, 0);
  std::array<Slide, 2> slides;
  for (int64_t axis = -axes; axis < 0; ++axis) {
    Slide& slide = slides[2 + axis];
    slide = {shape[axis], 0, taps[axis], stride[axis], dilation[axis], before[axis], after[axis]};
    if (arguments.padding.is_same) pad_to_same_size(slide);
    slide.count = count_windows(slide, arguments.ceil_mode);
    if (slide.count < 1) {
      fail<ShapeMismatch>(op, "a window spans ", slide.span(), ", but axis ", shape.size() + axis,
                          " of ", shape, " has ", slide.size + slide.before + slide.after,
                          " elements with its padding; use a smaller kernel, or more padding");
    }
  }
  return slides;
}

Steps inside(const Steps& steps, int64_t size) {
  const auto first_from = [&](int64_t position) {
    return std::min(ceil_div(std::max<int64_t>(position - steps.first, 0), steps.step),
                    steps.count);
  };
  return {first_from(0), first_from(size) - first_from(0)};
}

Tensor along(const Tensor& x, int64_t axis, const Steps& steps) {
  if (steps.count == 0) return slice(x, axis, 0, 0);
  return slice(x, axis, steps.first, steps.first + (steps.count - 1) * steps.step + 1, steps.step);
}

bool is_channels_last(const Tensor& x) { return x.shape()[1] > 1 && x.strides()[1] == 1; }
Tensor channels_last(const Tensor& x) { return with_axis_moved(x, 1, x.ndim() - 1); }
Tensor channels_first(const Tensor& x) { return with_axis_moved(x, x.ndim() - 1, 1); }

}  // namespace tenfuse::windows
