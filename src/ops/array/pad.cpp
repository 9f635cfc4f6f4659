#include "tenfuse/ops/pad.hpp"

#include <algorithm>
#include <utility>

#include "autograd/tape.hpp"
#include "ops/core/check.hpp"
#include "ops/core/number_range.hpp"
#include "ops/core/sum_to.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

constexpr const char* kPad = "pad";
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

Tensor empty_padded(const Tensor& x, const Margins& margins) {
  Shape shape = x.shape();
  for (int64_t axis = 0; axis < x.ndim(); ++axis)
    shape[axis] += margins.before[axis] + margins.after[axis];
  return empty(shape, {.dtype = x.dtype(), .device = x.device()});
}

Tensor pad_with_constant(const Tensor& x, const Margins& margins, Scalar value) {
  check_in_range(kPad, value, x.dtype());
  const Tensor y = empty_padded(x, margins);
  Tensor rest = y;
  for (int64_t axis = 0; axis < x.ndim(); ++axis) {
    const int64_t first = margins.before[axis];
    const int64_t last = first + x.shape()[axis];
    if (first > 0) assign(slice(rest, axis, 0, first), value);
    if (last < y.shape()[axis]) assign(slice(rest, axis, last, {}), value);
    rest = slice(rest, axis, first, last);
  }
  assign(rest, x.detach());
  return autograd::record(kPad, y, {x}, {}, [margins](const autograd::Backward& backward) {
    return autograd::Gradients{inside(backward.grad(), margins)};
  });
}

/// Two views of a padded tensor: a part of a margin, and the entries that broadcast to it.
struct Repeat {
  Tensor copy;
  Tensor original;
};

/// The entries that follow the last of `x` along `axis`: `count` of them, or one period if that is
/// fewer. A single entry stands for any count.
Tensor continuation(const Tensor& x, int64_t axis, int64_t count, PadMode mode) {
  if (mode == PadMode::Replicate) return slice(x, axis, -1, {});
  return slice(mode == PadMode::Circular ? x : slice(x, axis, -2, {}, -1), axis, 0, count);
}

/// Adds the repeats that carry `start`, the first entries of `line`, on to the end of `axis`. Each
/// draws on all that is there by then, so a wide margin needs few.
void continue_line(const Tensor& line, Tensor start, int64_t axis, PadMode mode,
                   std::vector<Repeat>& repeats) {
  const int64_t end = line.shape()[axis];
  int64_t size = start.shape()[axis];
  if (size == 1) mode = PadMode::Replicate;
  while (size < end) {
    const Tensor original = continuation(start, axis, end - size, mode);
    const int64_t last = mode == PadMode::Replicate ? end : size + original.shape()[axis];
    repeats.push_back({slice(line, axis, size, last), original});
    start = slice(line, axis, 0, last);
    size = last;
  }
}

/// What fills the margins of `y`, in order: the last axis first. `core` has the entries inside
/// them.
std::vector<Repeat> repeats_in(const Tensor& y, Tensor core, const Margins& margins, PadMode mode) {
  std::vector<Repeat> repeats;
  Margins unfilled = margins;
  for (int64_t axis = y.ndim() - 1; axis >= 0; --axis) {
    const int64_t before = std::exchange(unfilled.before[axis], 0);
    const int64_t after = std::exchange(unfilled.after[axis], 0);
    if (before + after == 0) continue;
    const int64_t size = core.shape()[axis];
    if (size == 0) {
      fail<InvalidArgument>(kPad, "axis ", axis,
                            " has no entries to repeat; only a constant can pad it");
    }
    const Tensor band = inside(y, unfilled);
    continue_line(slice(band, axis, before, {}), core, axis, mode, repeats);
    continue_line(flip(slice(band, axis, 0, before + size), axis), flip(core, axis), axis, mode,
                  repeats);
    core = band;
  }
  return repeats;
}

Tensor pad_with_entries(const Tensor& x, const Margins& margins, PadMode mode);

/// The transpose of `pad_with_entries`: each entry of a margin is added to the one that it repeats.
Tensor fold_margins(const Tensor& y, const Margins& margins, PadMode mode) {
  const Tensor sums = clone(y.detach());
  const Tensor core = inside(sums, margins);
  for (auto left = repeats_in(sums, core, margins, mode); !left.empty(); left.pop_back()) {
    auto& [copy, original] = left.back();
    original += sum_to(copy, original.shape());
  }
  return autograd::record(kPad, core, {y}, {}, [margins, mode](const autograd::Backward& backward) {
    return autograd::Gradients{pad_with_entries(backward.grad(), margins, mode)};
  });
}

Tensor pad_with_entries(const Tensor& x, const Margins& margins, PadMode mode) {
  const Tensor y = empty_padded(x, margins);
  assign(inside(y, margins), x.detach());
  for (const auto& [copy, original] : repeats_in(y, x.detach(), margins, mode))
    assign(copy, original);
  return autograd::record(kPad, y, {x}, {}, [margins, mode](const autograd::Backward& backward) {
    return autograd::Gradients{fold_margins(backward.grad(), margins, mode)};
  });
}

}  // namespace

Tensor pad(const Tensor& x, const std::vector<int64_t>& widths, PadMode mode, Scalar value) {
  check_defined(kPad, {x});
  if (widths.size() % 2 != 0 || std::ssize(widths) > 2 * x.ndim()) {
    fail<InvalidArgument>(kPad, "there are ", widths.size(), " widths for a tensor of shape ",
                          x.shape(), "; give two for each of its last axes, the last axis first");
  }
  if (mode != PadMode::Constant && value.to_double() != 0)
    fail<InvalidArgument>(kPad, "only the constant mode takes a value");

  const Shape none = Shape::filled(x.ndim(), 0);
  Margins added{none, none};
  Margins cropped{none, none};
  for (int64_t i = 0; i < std::ssize(widths); ++i) {
    const int64_t axis = x.ndim() - 1 - i / 2;
    const int64_t width = widths[i];
    const int64_t left = x.shape()[axis] - cropped.before[axis];
    if (width < -left || width > kWidest) {
      fail<InvalidArgument>(kPad, "a width of ", width, " is out of range for axis ", axis, " of ",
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
