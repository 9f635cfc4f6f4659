#include "tenfuse/shape.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace tenfuse {
namespace {

// So that a count of bytes, also rounded up to a size class, fits 63 bits.
constexpr int64_t kMaxElements = int64_t{1} << 59;

void check_rank(int64_t rank) {
  if (rank < 0 || rank > kMaxRank) {
    fail<InvalidArgument>("shape", rank, " axes; a tensor has at most ", kMaxRank);
  }
}

}  // namespace

Shape::Shape(std::span<const int64_t> values) : rank_(std::ssize(values)) {
  check_rank(rank_);
  std::ranges::copy(values, begin());
}

Shape Shape::filled(int64_t rank, int64_t value) {
  check_rank(rank);
  Shape shape;
  shape.rank_ = rank;
  std::ranges::fill(shape, value);
  return shape;
}

void Shape::insert(int64_t axis, int64_t value) {
  check_rank(rank_ + 1);
  for (int64_t i = rank_++; i > axis; --i) begin()[i] = begin()[i - 1];
  begin()[axis] = value;
}

void Shape::erase(int64_t axis) {
  std::copy(begin() + axis + 1, end(), begin() + axis);
  --rank_;
}

Shape Shape::range(int64_t first, int64_t last) const {
  return {std::span(begin() + first, begin() + std::max(first, last))};
}

int64_t Shape::numel() const {
  // Zeros stay out of the product, because the strides of an empty tensor must not overflow either.
  int64_t product = 1;
  bool has_zero = false;
  for (const int64_t size : *this) {
    if (size < 0) fail<InvalidArgument>("shape", *this, " has a negative size");
    has_zero |= size == 0;
    if (size != 0 && (__builtin_mul_overflow(product, size, &product) || product > kMaxElements)) {
      fail<InvalidArgument>("shape", *this, " has too many elements; the limit is 2^59");
    }
  }
  return has_zero ? 0 : product;
}

bool Shape::operator==(const Shape& other) const { return std::ranges::equal(*this, other); }

Strides contiguous_strides(const Shape& shape) {
  shape.numel();
  Strides strides = shape;
  int64_t stride = 1;
  for (int64_t axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

Shape broadcast_shapes(const Shape& a, const Shape& b, const char* op) {
  Shape result = a.size() >= b.size() ? a : b;
  for (int64_t axis = -1; axis >= -std::min(a.size(), b.size()); --axis) {
    if (a[axis] != b[axis] && a[axis] != 1 && b[axis] != 1) {
      fail<BroadcastIncompatible>(op, "shapes ", a, " and ", b, " do not broadcast: sizes ",
                                  a[axis], " and ", b[axis], " on axis ", axis,
                                  " must be equal, or one be 1");
    }
    result[axis] = a[axis] == 1 ? b[axis] : a[axis];
  }
  return result;
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (int64_t axis = 0; axis < shape.size(); ++axis)
    stream << (axis > 0 ? ", " : "") << shape[axis];
  return stream << ']';
}

}  // namespace tenfuse
