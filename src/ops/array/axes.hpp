#pragma once

// Lists of axes, and shapes that differ along one.

#include <bitset>

#include "tenfuse/ops/reduce.hpp"

namespace tenfuse {

/// The axes in the order given, each in [0, rank) and none twice.
Shape resolve_axes(const char* op, const Axes& axis, int64_t rank);

inline Shape with_size(Shape shape, int64_t axis, int64_t size) {
  shape[axis] = size;
  return shape;
}

/// Which axes of a shape are reduced.
struct Reduced {
  Shape whole;
  std::bitset<kMaxRank> axes;

  Reduced(const char* op, const Tensor& x, const Axes& axis);

  Shape shape(bool keepdims) const;
  /// The elements that go into each result.
  int64_t count() const;
  /// A result's gradient, repeated for each of its elements.
  Tensor spread(const Tensor& grad) const;
  void check_not_empty(const char* op) const;
};

}  // namespace tenfuse
