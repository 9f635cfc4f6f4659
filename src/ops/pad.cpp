#include "tenfuse/ops/pad.hpp"

#include <algorithm>

#include "autograd/tape.hpp"
#include "ops/axes.hpp"
#include "ops/check.hpp"
#include "ops/joining.hpp"
#include "ops/number_range.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

constexpr const char* kOp = "pad";
constexpr int64_t kWidest = int64_t{1} << 59;

/// What is added at the two ends of each axis.
struct Margins {
  Shape before;
  Shape after;
};

/// The view of `x` that is left within the margins.
Tensor inside(Tensor x, const Margins& margins) {
  for (int64_t axis = 0; axis < x.ndim(); ++axis) {
    if (margins.before[axis] + margins.after[axis] > 0)
      x = slice(x, axis, margins.before[axis], x.shape()[axis] - margins.after[axis]);
  }
  return x;
}

Tensor pad_with_constant(const Tensor& x, const Margins& margins, Scalar value) {
  check_in_range(kOp, value, x.dtype());
  Shape shape = x.shape();
  for (int64_t axis = 0; axis < x.ndim(); ++axis)
    shape[axis] += margins.before[axis] + margins.after[axis];
  const Tensor y = empty(shape, {.dtype = x.dtype(), .device = x.device()});
  Tensor rest = y;
  for (int64_t axis = 0; axis < x.ndim(); ++axis) {
    const int64_t first = margins.before[axis];
    const int64_t last = first + x.shape()[axis];
    if (first > 0) assign(slice(rest, axis, 0, first), value);
    if (last < shape[axis]) assign(slice(rest, axis, last, {}), value);
    rest = slice(rest, axis, first, last);
  }
  assign(rest, x.detach());
  return autograd::record(kOp, y, {x}, {}, [margins](const autograd::Backward& backward) {
    return autograd::Gradients{inside(backward.grad(), margins)};
  });
}

/// The `count` entries that follow the last along `axis`.
Tensor continuation(const Tensor& x, int64_t axis, int64_t count, PadMode mode) {
  const int64_t size = x.shape()[axis];
  if (mode == PadMode::Replicate || size == 1)
    return broadcast_to(slice(x, axis, -1, {}), with_size(x.shape(), axis, count));
  const Tensor next = mode == PadMode::Circular ? x : slice(x, axis, -2, {}, -1);
  const int64_t period = next.shape()[axis];
  if (count <= period) return slice(next, axis, 0, count);
  // The pattern repeats after one copy of a circle, and after two of a reflection.
  const Tensor cycle =
      mode == PadMode::Circular ? x : join(kOp, std::array{next, slice(x, axis, 1, {})}, axis);
  const int64_t cycles = count / cycle.shape()[axis] + 1;
  return slice(tile(cycle, with_size(Shape::filled(x.ndim(), 1), axis, cycles)), axis, 0, count);
}

Tensor pad_with_entries(Tensor x, const Margins& margins, PadMode mode) {
  for (int64_t axis = x.ndim() - 1; axis >= 0; --axis) {
    const int64_t before = margins.before[axis];
    const int64_t after = margins.after[axis];
    if (before + after == 0) continue;
    if (x.shape()[axis] == 0) {
      fail<InvalidArgument>(kOp, "axis ", axis,
                            " has no entries to repeat; only a constant can pad it");
    }
    std::vector<Tensor> pieces;
    if (before > 0) pieces.push_back(flip(continuation(flip(x, axis), axis, before, mode), axis));
    pieces.push_back(x);
    if (after > 0) pieces.push_back(continuation(x, axis, after, mode));
    x = join(kOp, pieces, axis);
  }
  return x;
}

}  // namespace

Tensor pad(const Tensor& x, const std::vector<int64_t>& widths, PadMode mode, Scalar value) {
  check_defined(kOp, {x});
  if (widths.size() % 2 != 0 || std::ssize(widths) > 2 * x.ndim()) {
    fail<InvalidArgument>(kOp, "there are ", widths.size(), " widths for a tensor of shape ",
                          x.shape(), "; give two for each of its last axes, the last axis first");
  }
  if (mode != PadMode::Constant && value.to_double() != 0)
    fail<InvalidArgument>(kOp, "only the constant mode takes a value");

  const Shape none = Shape::filled(x.ndim(), 0);
  Margins added{none, none};
  Margins cropped{none, none};
  for (int64_t i = 0; i < std::ssize(widths); ++i) {
    const int64_t axis = x.ndim() - 1 - i / 2;
    const int64_t width = widths[i];
    const int64_t left = x.shape()[axis] - cropped.before[axis];
    if (width < -left || width > kWidest) {
      fail<InvalidArgument>(kOp, "a width of ", width, " is out of range for axis ", axis, " of ",
                            x.shape(), "; it can crop at most ", left, " entries");
    }
    Margins& margins = width < 0 ? cropped : added;
    (i % 2 == 0 ? margins.before : margins.after)[axis] = std::abs(width);
  }
  const Tensor kept = inside(x, cropped);
  if (added.before == none && added.after == none) return clone(kept);
  return mode == PadMode::Constant ? pad_with_constant(kept, added, value)
                                   : pad_with_entries(kept, added, mode);
}

}  // namespace tenfuse
