#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>
#include <vector>

#include "tenfuse/export.hpp"

namespace tenfuse {

/// The most axes that a tensor can have.
inline constexpr int64_t kMaxRank = 12;

/// One integer per axis, held inline. Growing past `kMaxRank` throws InvalidArgument.
class TENFUSE_API Shape {
 public:
  using value_type = int64_t;
  using iterator = int64_t*;
  using const_iterator = const int64_t*;

  Shape() = default;
  Shape(std::span<const int64_t> values);
  Shape(std::initializer_list<int64_t> values) : Shape(std::span(values.begin(), values.size())) {}
  Shape(const std::vector<int64_t>& values) : Shape(std::span(values)) {}
  static Shape filled(int64_t rank, int64_t value);

  int64_t size() const { return rank_; }
  bool empty() const { return rank_ == 0; }
  /// A negative `axis` counts from the end. Not checked.
  int64_t& operator[](int64_t axis) { return begin()[axis < 0 ? axis + rank_ : axis]; }
  int64_t operator[](int64_t axis) const { return begin()[axis < 0 ? axis + rank_ : axis]; }
  iterator begin() { return values_.data(); }
  iterator end() { return values_.data() + rank_; }
  const_iterator begin() const { return values_.data(); }
  const_iterator end() const { return values_.data() + rank_; }

  void push_back(int64_t value) { insert(rank_, value); }
  void insert(int64_t axis, int64_t value);
  void erase(int64_t axis);
  /// The axes in [first, last).
  Shape range(int64_t first, int64_t last) const;
  /// The product of the sizes. Throws InvalidArgument for a negative size or an overflow.
  int64_t numel() const;

  bool operator==(const Shape& other) const;

 private:
  std::array<int64_t, kMaxRank> values_{};
  int64_t rank_ = 0;
};

/// Steps between neighbours along each axis, in elements. They may be zero or negative.
using Strides = Shape;

/// The strides of a row-major tensor.
TENFUSE_API Strides contiguous_strides(const Shape& shape);
/// The shape of `a + b`. Throws BroadcastIncompatible in the name of `op`.
TENFUSE_API Shape broadcast_shapes(const Shape& a, const Shape& b,
                                   const char* op = "broadcast_shapes");
/// Prints "[8, 64]".
TENFUSE_API std::ostream& operator<<(std::ostream& stream, const Shape& shape);

}  // namespace tenfuse
