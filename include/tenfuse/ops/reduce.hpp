#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <vector>

#include "tenfuse/scalar_op.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The axes to reduce: one, a list, or all. An empty list reduces nothing. One that is out of range
/// or repeated throws InvalidArgument.
class Axes {
 public:
  Axes(int64_t axis) : list_(Shape{axis}) {}
  Axes(std::initializer_list<int64_t> axes) : list_(Shape(axes)) {}
  Axes(const std::vector<int64_t>& axes) : list_(Shape(axes)) {}
  Axes(const Shape& axes) : list_(axes) {}
  Axes(std::nullopt_t /*all*/) {}
  /// `sum(x, true)` would mean axis 1: write `sum(x, Axes::all(), true)`.
  template <std::same_as<bool> Flag>
  Axes(Flag) = delete;
  static Axes all() { return std::nullopt; }

  /// Nothing, for all axes.
  const std::optional<Shape>& list() const { return list_; }

 private:
  std::optional<Shape> list_;
};

/// Half precision adds up in float32, and integers and bools in int64. An empty sum is 0.
TENFUSE_API Tensor sum(const Tensor& x, const Axes& axis = Axes::all(), bool keepdims = false);
/// Needs a floating dtype. An empty mean is NaN.
TENFUSE_API Tensor mean(const Tensor& x, const Axes& axis = Axes::all(), bool keepdims = false);
/// NaN wins, and ties share the gradient evenly. An empty axis throws InvalidArgument.
TENFUSE_API Tensor max(const Tensor& x, const Axes& axis = Axes::all(), bool keepdims = false);
/// As `max`.
TENFUSE_API Tensor min(const Tensor& x, const Axes& axis = Axes::all(), bool keepdims = false);
/// `sum`, `max`, `min` or the product, which has the dtypes of a sum and is 1 when empty.
TENFUSE_API Tensor reduce(ReduceOp op, const Tensor& x, const Axes& axis = Axes::all(),
                          bool keepdims = false);

/// The int64 index of the first NaN, else of the first largest; with no axis, in row-major order.
TENFUSE_API Tensor argmax(const Tensor& x, std::optional<int64_t> axis = {}, bool keepdims = false);

}  // namespace tenfuse
