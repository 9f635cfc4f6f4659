#pragma once

// Arithmetic on shapes and strides.

#include <optional>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The bytes [first, last) that a view touches, counted from its first element.
struct ByteRange {
  int64_t first = 0;
  int64_t last = 0;

  bool empty() const { return first == last; }
  int64_t size() const { return last - first; }
};

/// Throws InvalidArgument if the ranks differ or the range overflows.
ByteRange byte_range(const Shape& shape, const Strides& strides, DType dtype);

/// The one stride that walks the axes [first, last) in row-major order, if there is one. It is 1
/// for a single element.
std::optional<int64_t> merged_stride(const Shape& shape, const Strides& strides, int64_t first,
                                     int64_t last);

/// The strides that show the same elements as `target`, which has as many, if any do.
std::optional<Strides> reshaped_strides(const Shape& shape, const Strides& strides,
                                        const Shape& target);

bool broadcasts_to(const Shape& shape, const Shape& target);
/// The strides of a view that `broadcasts_to` the target.
Strides broadcast_strides(const Shape& shape, const Strides& strides, const Shape& target);

/// The axes, from the largest stride to the smallest.
Shape axes_by_stride(const Strides& strides);

/// Whether the device's buffer handles are addresses.
inline bool has_addresses(Device device) {
  return device.is_cpu() || device.type() == DeviceType::Cuda;
}

/// Whether two elements of `x` may be the same memory.
bool may_overlap_itself(const Tensor& x);
/// Whether the two tensors' byte ranges meet. A quantized one has all its blocks' storage.
bool may_overlap(const Tensor& a, const Tensor& b);
/// Whether each element of `a` is the same memory as that element of `b`.
bool is_same_view(const Tensor& a, const Tensor& b);

}  // namespace tenfuse
