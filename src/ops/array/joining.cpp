// The functions of tenfuse/ops/manipulation.hpp that join and cut.

#include "ops/array/joining.hpp"

#include <algorithm>
#include <limits>

#include "autograd/tape.hpp"
#include "core/arithmetic.hpp"
#include "ops/array/axes.hpp"
#include "ops/array/indexing.hpp"
#include "ops/core/check.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/indexing.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/searching.hpp"
#include "tenfuse/ops/statistics.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

using autograd::Backward;
using autograd::Gradients;

/// More pieces than this are a mistake: a broadcast axis can be of any length.
constexpr int64_t kMostPieces = int64_t{1} << 24;

void check_has_tensors(const char* op, std::span<const Tensor> arrays) {
  if (arrays.empty()) fail<InvalidArgument>(op, "the list is empty; it needs at least one tensor");
  for (const Tensor& x : arrays) check_defined(op, {x});
}

std::vector<int64_t> equal_sizes(const char* op, int64_t count, int64_t size) {
  if (count > kMostPieces)
    fail<InvalidArgument>(op, "that is ", count, " pieces; the limit is ", kMostPieces);
  std::vector<int64_t> sizes(count, size);
  return sizes;
}

/// The pieces share one node, so that their gradients are joined and not padded and added.
std::vector<Tensor> cut(const char* op, const Tensor& x, const std::vector<int64_t>& sizes,
                        int64_t axis) {
  std::vector<Tensor> pieces;
  pieces.reserve(sizes.size());
  {
    const auto guard = no_grad();
    int64_t first = 0;
    for (const int64_t size : sizes) {
      pieces.push_back(slice(x, axis, first, first + size));
      first += size;
    }
  }
  if (!autograd::is_tracked(x)) return pieces;
  const TensorOptions options{.dtype = x.dtype(), .device = x.device()};
  autograd::record_node(
      op, pieces, {x}, {}, [op, sizes, axis, options, shape = x.shape()](const Backward& backward) {
        std::vector<Tensor> grads(backward.grads.begin(), backward.grads.end());
        for (size_t i = 0; i < grads.size(); ++i) {
          if (!grads[i].defined())
            grads[i] = broadcast_to(zeros({}, options), with_size(shape, axis, sizes[i]));
        }
        return Gradients{join(op, grads, axis)};
      });
  return pieces;
}

Tensor roll_along(const Tensor& x, int64_t shift, int64_t axis) {
  const int64_t size = x.shape()[axis];
  const int64_t moved = size == 0 ? 0 : (shift % size + size) % size;
  std::vector<Tensor> pieces = cut("roll", x, {size - moved, moved}, axis);
  std::swap(pieces[0], pieces[1]);
  return join("roll", pieces, axis);
}

/// A copy in which each run of the axes from `first` on comes `count` times, so that `axis` grows.
Tensor repeat_runs(const Tensor& x, int64_t axis, int64_t first, int64_t count) {
  const int64_t outer = x.shape().range(0, first).numel();
  const int64_t inner = x.shape().range(first, x.ndim()).numel();
  return reshape(clone(broadcast_to(reshape(x, {outer, 1, inner}), {outer, count, inner})),
                 with_size(x.shape(), axis, Shape{x.shape()[axis], count}.numel()));
}

/// For each entry of the result, which of the `counts` it stems from.
Tensor origins_of(const Tensor& counts) {
  if (counts.size() == 0) return counts;
  const auto fewest = min(counts).item<int64_t>();
  const auto most = max(counts).item<int64_t>();
  if (fewest < 0 || most > std::numeric_limits<int64_t>::max() / counts.size()) {
    fail<InvalidArgument>("repeat", "a count is ", fewest < 0 ? fewest : most,
                          "; it must be 0 or more, and leave a size that a tensor can have");
  }
  const Tensor ends = cumulative_sum(counts);
  return searchsorted(ends, arange(0, select(ends, 0, -1).scalar(), 1, {.device = counts.device()}),
                      SearchSide::Right);
}

}  // namespace

Tensor join(const char* op, std::span<const Tensor> arrays, int64_t axis) {
  check_has_tensors(op, arrays);
  const Tensor& lead = arrays[0];
  axis = resolve_axis(op, axis, lead.ndim());
  Shape shape = with_size(lead.shape(), axis, 0);
  DType dtype = lead.dtype();
  for (const Tensor& x : arrays) {
    if (x.ndim() != lead.ndim() || with_size(x.shape(), axis, shape[axis]) != shape) {
      fail<ShapeMismatch>(op, "the tensors are ", lead.shape(), " and ", x.shape(),
                          "; they must agree on every axis but ", axis);
    }
    common_device(op, {lead, x});
    dtype = promote_types(dtype, x.dtype());
    shape[axis] += x.shape()[axis];
    shape.numel();
  }

  const Tensor y = empty(shape, {.dtype = dtype, .device = lead.device()});
  {
    const auto guard = no_grad();
    int64_t first = 0;
    for (const Tensor& x : arrays) {
      const int64_t last = first + x.shape()[axis];
      assign(slice(y, axis, first, last), x);
      first = last;
    }
  }
  if (std::ranges::none_of(arrays, autograd::is_tracked)) return y;

  std::vector<int64_t> sizes;
  std::vector<DType> dtypes;
  for (const Tensor& x : arrays) {
    sizes.push_back(x.shape()[axis]);
    dtypes.push_back(x.dtype());
  }
  return autograd::record(op, y, std::vector(arrays.begin(), arrays.end()), {},
                          [op, sizes, dtypes, axis](const Backward& backward) {
                            Gradients grads = cut(op, backward.grad(), sizes, axis);
                            for (size_t i = 0; i < grads.size(); ++i)
                              grads[i] = backward.wants[i] ? grads[i].astype(dtypes[i]) : Tensor();
                            return grads;
                          });
}

Tensor concat(const std::vector<Tensor>& arrays, int64_t axis) {
  check_has_tensors("concat", arrays);
  // As in PyTorch, an empty vector joins anything, so that a loop can start from one.
  const auto is_blank = [](const Tensor& x) { return x.shape() == Shape{0}; };
  const auto lead = std::ranges::find_if_not(arrays, is_blank);
  if (lead == arrays.end()) return join("concat", arrays, 0);
  const Shape blank = with_size(lead->shape(), resolve_axis("concat", axis, lead->ndim()), 0);
  std::vector<Tensor> pieces = arrays;
  for (Tensor& x : pieces) {
    if (is_blank(x)) x = reshape(x, blank);
  }
  return join("concat", pieces, axis);
}

Tensor stack(const std::vector<Tensor>& arrays, int64_t axis) {
  check_has_tensors("stack", arrays);
  axis = resolve_axis("stack", axis, arrays[0].ndim() + 1);
  std::vector<Tensor> entries;
  entries.reserve(arrays.size());
  for (const Tensor& x : arrays) {
    check_same_shape("stack", "a later tensor", x, arrays[0].shape());
    entries.push_back(expand_dims(x, axis));
  }
  return join("stack", entries, axis);
}

std::vector<Tensor> split(const Tensor& x, int64_t size, int64_t axis) {
  check_defined("split", {x});
  axis = resolve_axis("split", axis, x.ndim());
  const int64_t whole = x.shape()[axis];
  if (size < std::min<int64_t>(whole, 1))
    fail<InvalidArgument>("split", "the size is ", size, "; it must be positive");
  if (size >= whole) return cut("split", x, {whole}, axis);
  std::vector<int64_t> sizes = equal_sizes("split", ceil_div(whole, size), size);
  sizes.back() = (whole - 1) % size + 1;
  return cut("split", x, sizes, axis);
}

std::vector<Tensor> split(const Tensor& x, const std::vector<int64_t>& sizes, int64_t axis) {
  check_defined("split", {x});
  axis = resolve_axis("split", axis, x.ndim());
  int64_t left = x.shape()[axis];
  for (const int64_t size : sizes) {
    if (size < 0) fail<InvalidArgument>("split", "a size is ", size, "; it must be 0 or more");
    if (left >= 0) left -= size;
  }
  if (left != 0) {
    fail<ShapeMismatch>("split", "the sizes must add up to ", x.shape()[axis], ", which is axis ",
                        axis, " of ", x.shape());
  }
  return cut("split", x, sizes, axis);
}

std::vector<Tensor> unstack(const Tensor& x, int64_t axis) {
  check_defined("unstack", {x});
  axis = resolve_axis("unstack", axis, x.ndim());
  std::vector<Tensor> entries = cut("unstack", x, equal_sizes("unstack", x.shape()[axis], 1), axis);
  for (Tensor& entry : entries) entry = squeeze(entry, axis);
  return entries;
}

Tensor roll(const Tensor& x, const Shape& shift, const Axes& axis) {
  check_defined("roll", {x});
  const Shape axes = axis.list().value_or(Shape{0});
  if (shift.size() != 1 && shift.size() != axes.size()) {
    fail<InvalidArgument>("roll", "there are ", shift.size(), " shifts for ", axes.size(),
                          " axes; give one, or one for each axis");
  }
  if (!axis.list()) return reshape(roll_along(flatten(x), shift[0], 0), x.shape());
  Tensor y = axes.empty() ? clone(x) : x;
  for (int64_t i = 0; i < axes.size(); ++i)
    y = roll_along(y, shift[shift.size() == 1 ? 0 : i], resolve_axis("roll", axes[i], x.ndim()));
  return y;
}

Tensor tile(const Tensor& x, const Shape& repetitions) {
  check_defined("tile", {x});
  if (std::ranges::any_of(repetitions, [](int64_t count) { return count < 0; }))
    fail<InvalidArgument>("tile", "the repetitions are ", repetitions, "; none may be negative");
  Tensor y = x;
  while (y.ndim() < repetitions.size()) y = expand_dims(y, 0);
  if (std::ranges::count(repetitions, 1) == repetitions.size()) return clone(y);
  for (int64_t axis = -1; axis >= -repetitions.size(); --axis) {
    if (repetitions[axis] != 1) y = repeat_runs(y, axis, y.ndim() + axis, repetitions[axis]);
  }
  return y;
}

Tensor repeat(const Tensor& x, const Operand& repeats, std::optional<int64_t> axis) {
  constexpr const char* kOp = "repeat";
  check_defined(kOp, {x, repeats});
  if (!axis) return repeat(flatten(x), repeats, 0);
  const int64_t along = resolve_axis(kOp, *axis, x.ndim());
  if (!repeats.is_tensor()) {
    const Scalar& count = repeats.number();
    if (is_floating(count.dtype()) || count.to_int64() < 0)
      fail<InvalidArgument>(kOp, "repeats is ", count, "; it must be an integer, 0 or more");
    return repeat_runs(x, along, along + 1, count.to_int64());
  }
  const Tensor& counts = repeats.tensor();
  const Shape list = {x.shape()[along]};
  check_index_dtype(kOp, "repeats", counts);
  common_device(kOp, {x, counts});
  check_broadcasts(kOp, "repeats", counts, list);
  return index_select(x, along, origins_of(broadcast_to(counts, list)));
}

}  // namespace tenfuse
