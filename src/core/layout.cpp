#include "core/layout.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/fail.hpp"

namespace tenfuse {
namespace {

/// Where `x` starts, in a space that it shares with every tensor that it can overlap.
int64_t start_of(const Tensor& x) {
  return has_addresses(x.device()) ? reinterpret_cast<intptr_t>(x.data()) : x.byte_offset();
}

bool share_a_space(const Tensor& a, const Tensor& b) {
  return a.storage() == b.storage() || (a.device() == b.device() && has_addresses(a.device()));
}

}  // namespace

ByteRange byte_range(const Shape& shape, const Strides& strides, DType dtype) {
  if (shape.size() != strides.size()) {
    fail<InvalidArgument>("tensor", "shape ", shape, " and strides ", strides, " differ in rank");
  }
  if (shape.numel() == 0) return {};
  ByteRange range{0, itemsize(dtype)};
  int64_t size = range.last;
  for (int64_t axis = 0; axis < shape.size(); ++axis) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(strides[axis], (shape[axis] - 1) * itemsize(dtype), &reach) ||
        (reach < 0 ? __builtin_sub_overflow(size, reach, &size)
                   : __builtin_add_overflow(size, reach, &size))) {
      fail<InvalidArgument>("tensor", "strides ", strides, " of shape ", shape, " overflow");
    }
    (reach < 0 ? range.first : range.last) += reach;
  }
  return range;
}

std::optional<int64_t> merged_stride(const Shape& shape, const Strides& strides, int64_t first,
                                     int64_t last) {
  int64_t stride = 1;
  int64_t count = 1;
  for (int64_t axis = last - 1; axis >= first; --axis) {
    if (shape[axis] == 1) continue;
    if (count == 1) stride = strides[axis];
    if (strides[axis] != stride * count) return std::nullopt;
    count *= shape[axis];
  }
  return stride;
}

std::optional<Strides> reshaped_strides(const Shape& shape, const Strides& strides,
                                        const Shape& target) {
  Strides result = contiguous_strides(target);
  if (shape.numel() == 0) return result;
  // From the last axis on, take the shortest runs of old and of new axes that hold equally many
  // elements. The old run must have one stride, which the new run then splits.
  int64_t old_axis = shape.size();
  int64_t new_axis = target.size();
  while (new_axis > 0) {
    const int64_t old_last = old_axis;
    const int64_t new_last = new_axis;
    int64_t old_count = 1;
    int64_t new_count = target[--new_axis];
    while (old_count != new_count) {
      if (old_count < new_count) {
        old_count *= shape[--old_axis];
      } else {
        new_count *= target[--new_axis];
      }
    }
    std::optional<int64_t> stride = merged_stride(shape, strides, old_axis, old_last);
    if (!stride) return std::nullopt;
    if (new_count == 1) continue;
    for (int64_t axis = new_last - 1; axis >= new_axis; --axis) {
      result[axis] = *stride;
      *stride *= target[axis];
    }
  }
  return result;
}

bool broadcasts_to(const Shape& shape, const Shape& target) {
  if (shape.size() > target.size()) return false;
  for (int64_t axis = -shape.size(); axis < 0; ++axis) {
    if (shape[axis] != 1 && shape[axis] != target[axis]) return false;
  }
  return true;
}

Strides broadcast_strides(const Shape& shape, const Strides& strides, const Shape& target) {
  Strides result = Strides::filled(target.size(), 0);
  for (int64_t axis = -shape.size(); axis < 0; ++axis) {
    if (shape[axis] == target[axis]) result[axis] = strides[axis];
  }
  return result;
}

Shape axes_by_stride(const Strides& strides) {
  Shape axes = strides;
  std::iota(axes.begin(), axes.end(), 0);
  const auto outer_first = [&](int64_t a, int64_t b) {
    return std::abs(strides[a]) > std::abs(strides[b]);
  };
  // An insertion sort is stable, and allocates nothing.
  for (int64_t* next = axes.begin(); next != axes.end(); ++next) {
    std::rotate(std::upper_bound(axes.begin(), next, *next, outer_first), next, next + 1);
  }
  return axes;
}

bool may_overlap_itself(const Tensor& x) {
  if (x.is_contiguous()) return false;
  const Shape axes = axes_by_stride(x.strides());
  int64_t reach = 0;
  for (int64_t i = axes.size() - 1; i >= 0; --i) {
    const int64_t size = x.shape()[axes[i]];
    const int64_t stride = std::abs(x.strides()[axes[i]]);
    if (size > 1 && stride <= reach) return true;
    reach += (size - 1) * stride;
  }
  return false;
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  if (const Blocks* blocks = a.storage()->blocks()) {
    const int64_t bytes = blocks->storage->bytes();
    return may_overlap(Tensor(blocks->storage, DType::UInt8, {bytes}, {1}), b);
  }
  if (b.storage()->blocks() != nullptr) return may_overlap(b, a);
  if (a.size() == 0 || b.size() == 0 || !share_a_space(a, b)) return false;
  const ByteRange in_a = byte_range(a.shape(), a.strides(), a.dtype());
  const ByteRange in_b = byte_range(b.shape(), b.strides(), b.dtype());
  const int64_t gap = start_of(b) - start_of(a);
  return in_a.first < gap + in_b.last && gap + in_b.first < in_a.last;
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return share_a_space(a, b) && start_of(a) == start_of(b) && a.dtype() == b.dtype() &&
         a.shape() == b.shape() && a.strides() == b.strides();
}

}  // namespace tenfuse
