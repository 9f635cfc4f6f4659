#include "tenfuse/ops/subscript.hpp"

#include <algorithm>
#include <numeric>

#include "core/layout.hpp"
#include "ops/array/axes.hpp"
#include "ops/array/gather.hpp"
#include "ops/array/indexing.hpp"
#include "ops/array/part.hpp"
#include "ops/array/searching.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/copy.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

constexpr const char* kOp = "index";

bool is_mask(const Tensor& array) { return array.dtype() == DType::Bool; }

bool has_array(const std::vector<Subscript>& key) {
  return std::ranges::any_of(
      key, [](const Subscript& entry) { return std::holds_alternative<Tensor>(entry); });
}

/// The axes of `x` that an ellipsis stands for.
int64_t axes_left_over(const Tensor& x, const std::vector<Subscript>& key) {
  int64_t indexed = 0;
  int64_t ellipses = 0;
  for (const Subscript& entry : key) {
    if (const auto* array = std::get_if<Tensor>(&entry)) {
      check_defined(kOp, {*array});
      indexed += is_mask(*array) ? array->ndim() : 1;
    } else if (std::holds_alternative<Ellipsis>(entry)) {
      ++ellipses;
    } else if (!std::holds_alternative<NewAxis>(entry)) {
      ++indexed;
    }
  }
  if (ellipses > 1) fail<IndexOutOfRange>(kOp, "there may be only one ellipsis");
  if (indexed > x.ndim())
    fail<IndexOutOfRange>(kOp, indexed, " indices for a tensor of ", x.ndim(), " axes");
  return x.ndim() - indexed;
}

/// Whether nothing stands between the key's tensors and integers.
bool are_together(const std::vector<Subscript>& key) {
  const auto picks = [](const Subscript& entry) {
    return std::holds_alternative<Tensor>(entry) || std::holds_alternative<int64_t>(entry);
  };
  const auto after = std::find_if_not(std::ranges::find_if(key, picks), key.end(), picks);
  return std::none_of(after, key.end(), picks);
}

/// What a key picks: a view, and the tensors that index its axes [first, last).
struct Selection {
  struct Array {
    Tensor values;
    /// The number of entries that it picks from.
    int64_t extent;
  };

  Tensor view;
  std::vector<Array> arrays;
  int64_t first = 0;
  int64_t last = 0;

  Selection(const Tensor& x, const std::vector<Subscript>& key) : view(x) {
    check_defined(kOp, {x});
    const int64_t left_over = axes_left_over(x, key);
    Shape indexed;
    int64_t axis = 0;
    for (const Subscript& entry : key) {
      if (const auto* index = std::get_if<int64_t>(&entry)) {
        view = select(view, axis, *index);
      } else if (const auto* range = std::get_if<Slice>(&entry)) {
        // Beside an array, a whole axis needs no view, which would be a further node of the tape.
        const bool is_whole = range->start.value_or(0) == 0 && range->step == 1 &&
                              range->stop.value_or(INT64_MAX) >= view.shape()[axis];
        if (!is_whole || !has_array(key))
          view = slice(view, axis, range->start, range->stop, range->step);
        ++axis;
      } else if (const auto* array = std::get_if<Tensor>(&entry)) {
        for (int64_t count = add_array(*array, axis); count > 0; --count) indexed.push_back(axis++);
      } else if (std::holds_alternative<NewAxis>(entry)) {
        view = expand_dims(view, axis++);
      } else {
        axis += left_over;
      }
    }
    if (arrays.empty()) return;
    first = are_together(key) ? indexed[0] : 0;
    last = first + indexed.size();
    Shape places = indexed;
    std::iota(places.begin(), places.end(), first);
    if (places != indexed) view = moveaxis(view, indexed, places);
  }

  /// Returns the number of axes that it stands for.
  int64_t add_array(Tensor array, int64_t axis) {
    if (!array.device().is_cpu()) common_device(kOp, {view, array});
    if (is_floating(array.dtype())) {
      fail<DTypeMismatch>(kOp, "an index is ", array.dtype(), "; it must hold integers or bools");
    }
    if (!is_mask(array)) {
      arrays.push_back({array, view.shape()[axis]});
      return 1;
    }
    if (array.ndim() == 0) {
      view = expand_dims(view, axis);
      array = expand_dims(array, 0);
    }
    const Shape covered = view.shape().range(axis, axis + array.ndim());
    if (array.shape() != covered) {
      fail<IndexOutOfRange>(kOp, "a mask is ", array.shape(), "; it must be ", covered,
                            ", as the axes that it stands for are");
    }
    arrays.push_back({array, array.size()});
    return array.ndim();
  }

  /// The view's shape, with `picked` in place of the indexed axes.
  Shape shape_with(const Shape& picked) const {
    Shape shape = view.shape().range(0, first);
    for (const int64_t size : picked) shape.push_back(size);
    for (int64_t axis = last; axis < view.ndim(); ++axis) shape.push_back(view.shape()[axis]);
    return shape;
  }

  /// [outer, extent, inner], for the view itself or for `extent` picked entries.
  Shape merged_shape(std::optional<int64_t> extent = {}) const {
    const Shape& shape = view.shape();
    return {shape.range(0, first).numel(), extent.value_or(shape.range(first, last).numel()),
            shape.range(last, shape.size()).numel()};
  }

  Tensor indices_of(const Array& array) const {
    if (is_mask(array.values)) return flat_nonzero(array.values).to(view.device());
    return wrap_indices(kOp, array.values.to(view.device()), array.extent);
  }

  /// The arrays as one, which indexes their axes in row-major order.
  Tensor merged_indices() const {
    if (arrays.size() == 1) return indices_of(arrays[0]);
    // A GPU reports a bad index late. Until then it must not stand for another element.
    const Formula& merge = cached_formula([] {
      const auto [outer, index, extent] = operands<3>();
      return where((outer >= 0) * (index >= 0) * (index < extent), outer * extent + index, -1);
    });
    std::vector<Operand> lists;
    for (const Array& array : arrays) lists.emplace_back(indices_of(array));
    const bool picks_any = broadcast_shape(kOp, lists).numel() > 0;
    Operand merged = 0;
    for (size_t i = 0; i < arrays.size(); ++i) {
      if (picks_any) check_indices(kOp, lists[i].tensor(), arrays[i].extent);
      merged = apply_map(kOp, merge, {merged, lists[i], arrays[i].extent})[0];
    }
    return merged.tensor();
  }
};

/// The entries `list` along the middle one of three axes.
Tensor entries_of(const Tensor& x, const Tensor& list) {
  return gather_along(kOp, x, 1, spread_indices(kOp, x, 1, list));
}

/// The bits of a contiguous tensor of three axes, as int32.
Tensor words_of(const Tensor& x) {
  const Shape shape = with_size(x.shape(), 2, x.shape()[2] * itemsize(x.dtype()) / 4);
  return {x.storage(), DType::Int32, shape, contiguous_strides(shape), x.byte_offset()};
}

bool has_whole_words(const Tensor& x, int64_t inner) {
  const bool is_aligned =
      x.byte_offset() % 4 == 0 &&
      (!has_addresses(x.device()) || reinterpret_cast<uintptr_t>(x.data()) % 4 == 0);
  return x.is_contiguous() && is_aligned && inner * itemsize(x.dtype()) % 4 == 0;
}

/// A backend can only add at an index. But integers wrap, so adding the difference between the new
/// bits and the old ones writes any value, and touches no other entry.
void write_entries(const Tensor& target, const Tensor& list, const Tensor& values) {
  const Formula& difference = cached_formula([] {
    const auto [fresh, old, wins] = operands<3>();
    return where(wins, fresh - old, 0);
  });
  const SortedIndices sorted(kOp, list, 0);
  const Tensor words = words_of(target);
  const Tensor change =
      apply_map(kOp, difference,
                {words_of(entries_of(values, sorted.order)), entries_of(words, sorted.values),
                 expand_dims(sorted.is_last, 1)})[0];
  add_along(kOp, words, 1, spread_indices(kOp, words, 1, sorted.values), change);
  target.storage()->mark_written();
}

/// The transpose of `entries_of`, added in place to a contiguous `total`.
void add_entries(const Tensor& total, const Tensor& list, const Tensor& values) {
  const DType wide = compute_type(total.dtype());
  const Tensor indices = spread_indices(kOp, total, 1, list);
  if (total.dtype() == wide) return add_along(kOp, total, 1, indices, values);
  if (values.size() == 0) return;
  if (2 * list.size() > total.shape()[1] || !has_whole_words(total, total.shape()[2]))
    return assign(total, scatter_along(kOp, total, total.shape(), 1, indices, values));
  // Half precision adds up in float32, where all the uses of an entry share the last one's slot.
  const Tensor slots = gather_along(kOp, last_writers(kOp, {total.shape()[1]}, 0, list), 0, list);
  const Tensor sums = scatter_along(kOp, {}, with_size(values.shape(), 1, list.size() + 1), 1,
                                    spread_indices(kOp, values, 1, slots), values.astype(wide));
  write_entries(
      total, list,
      (entries_of(total, list).astype(wide) + entries_of(sums, slots)).astype(total.dtype()));
}

/// `entries_of` for `x` reshaped to `merged`, as one node of the tape, so that the gradients of a
/// loop's picks meet in one tensor.
Tensor pick_entries(const Tensor& x, const Shape& merged, const Tensor& list) {
  return autograd::record(kOp, entries_of(reshape(x.detach(), merged), list), {x}, {list},
                          [merged, shape = x.shape()](const autograd::Backward& backward) {
                            const Tensor &grad = backward.grad(), &used = backward.saved[0];
                            if (const Tensor total = autograd::take_gradient_so_far(0, clone);
                                total.defined()) {
                              add_entries(reshape(total, merged), used, grad);
                              return autograd::Gradients{total};
                            }
                            const Tensor indices = broadcast_to(expand_dims(used, 1), grad.shape());
                            return autograd::Gradients{
                                reshape(scatter_along(kOp, {}, merged, 1, indices, grad), shape)};
                          });
}

/// As in NumPy, leading axes of size 1 need no counterpart.
Tensor without_leading_ones(Tensor x, int64_t rank) {
  while (x.ndim() > rank && x.shape()[0] == 1) x = squeeze(x, 0);
  return x;
}

void assign_picked(const Selection& selection, const Tensor& source) {
  const Tensor& view = selection.view;
  const Tensor& array = selection.arrays[0].values;
  if (selection.arrays.size() == 1 && is_mask(array) && source.size() == 1) {
    Shape shape = array.shape();
    while (shape.size() < view.ndim() - selection.first) shape.push_back(1);
    return assign(view, where(reshape(array.to(view.device()), shape), reshape(source, {}), view));
  }

  const Tensor indices = selection.merged_indices();
  const Tensor list = flatten(indices);
  const Shape picked = selection.shape_with(indices.shape());
  const Shape merged = selection.merged_shape();
  const Tensor given = without_leading_ones(source, picked.size());
  check_broadcasts("assign", "the source", given, picked);
  if (picked.numel() == 0 || view.size() == 0) return check_indices(kOp, list, merged[1]);
  const Tensor values = reshape(broadcast_to(given, picked), selection.merged_shape(list.size()));
  if (has_whole_words(view, merged[2])) return write_entries(reshape(view, merged), list, values);

  const Tensor writer = last_writers(kOp, {merged[1]}, 0, list);
  const Tensor result = where(expand_dims(writer > 0, 1),
                              entries_of(values, maximum(writer - 1, 0)), reshape(view, merged));
  assign(view, reshape(result, view.shape()));
}

}  // namespace

Tensor subscript(const Tensor& x, const std::vector<Subscript>& key) {
  if (!has_array(key)) {
    if (!autograd::is_tracked(x)) return Selection(x, key).view;
    return view_part(kOp, x, [key](const Tensor& whole) { return Selection(whole, key).view; });
  }
  const Selection selection(x, key);
  const Tensor indices = selection.merged_indices();
  return reshape(pick_entries(selection.view, selection.merged_shape(), flatten(indices)),
                 selection.shape_with(indices.shape()));
}

void assign_subscript(const Tensor& target, const std::vector<Subscript>& key,
                      const Operand& source) {
  check_defined("assign", {target, source});
  const Selection selection(target, key);
  const Tensor& view = selection.view;
  if (selection.arrays.empty()) {
    return assign(view,
                  source.is_tensor() ? without_leading_ones(source.tensor(), view.ndim()) : source);
  }
  check_assignable(view, source);
  assign_picked(selection,
                source.is_tensor()
                    ? moved_for(source.tensor(), view.device(), view.dtype()).astype(view.dtype())
                    : full({}, source.number(), {.dtype = view.dtype(), .device = view.device()}));
}

}  // namespace tenfuse
