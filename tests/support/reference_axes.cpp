#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <utility>

#include "support/formats.hpp"
#include "support/reference.hpp"

namespace tenfuse::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Strides row_major(const Shape& shape) {
  Strides strides = shape;
  int64_t step = 1;
  for (int64_t axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = step;
    step *= shape[axis];
  }
  return strides;
}

Strides broadcast_strides(const Shape& from, const Shape& to) {
  const Strides dense = row_major(from);
  Strides strides = Shape::filled(to.size(), 0);
  for (int64_t axis = -from.size(); axis < 0; ++axis) {
    if (from[axis] != 1) strides[axis] = dense[axis];
  }
  return strides;
}

Array gather(const Array& x, const Shape& shape, const std::vector<int64_t>& sources) {
  Array y(shape, x.dtype);
  for (int64_t i = 0; i < y.size(); ++i) {
    y.values[i] = x.values[sources[i]];
    y.errors[i] = x.errors[sources[i]];
  }
  return y;
}

/// Where each element of `index_select(x, axis, index)` lies in `x`, which has `shape`.
std::vector<int64_t> selected(Shape shape, int64_t axis, const Array& index) {
  Strides strides = row_major(shape);
  const int64_t stride = std::exchange(strides[axis], 0);
  shape[axis] = index.size();
  std::vector<int64_t> places = offsets(shape, strides);
  for (int64_t i = 0; i < std::ssize(places); ++i) {
    places[i] += static_cast<int64_t>(index.values[i / stride % index.size()]) * stride;
  }
  return places;
}

/// Adds each element of `x` to its place in an array of `shape`. The terms' own errors may all lean
/// one way in a kernel's arithmetic, but those of rounding to a half are independent.
Array add_up(const Array& x, const Shape& shape, const std::vector<int64_t>& places) {
  struct Total {
    long double sum = 0;
    double count = 0;
    double magnitude = 0;
    double errors = 0;
    double squared_errors = 0;
  };
  Array y(shape, x.dtype);
  std::vector<Total> totals(y.size());
  for (int64_t i = 0; i < x.size(); ++i) {
    Total& total = totals[places[i]];
    total.sum += x.values[i];
    total.count += 1;
    total.magnitude += std::abs(x.values[i]);
    total.errors += x.errors[i];
    total.squared_errors += x.errors[i] * x.errors[i];
  }
  const double eps = x.epsilon();
  for (int64_t i = 0; i < y.size(); ++i) {
    const Total& total = totals[i];
    y.values[i] = static_cast<double>(total.sum);
    if (!std::isfinite(y.values[i])) continue;
    const double inherited = itemsize(x.dtype) < 4
                                 ? std::min(total.errors, 3 * std::sqrt(total.squared_errors))
                                 : total.errors;
    y.errors[i] = inherited + eps * total.magnitude * (2 + 2 * std::log2(1 + total.count));
  }
  return y;
}

/// Of factors that have no errors of their own.
Array multiply_up(const Array& x, const Shape& shape, const std::vector<int64_t>& places) {
  Array y(shape, x.dtype);
  std::ranges::fill(y.values, 1);
  for (int64_t i = 0; i < x.size(); ++i) {
    y.values[places[i]] *= x.values[i];
    if (std::abs(x.values[i]) != 1) y.errors[places[i]] += x.epsilon();
  }
  for (int64_t i = 0; i < y.size(); ++i) {
    y.errors[i] = std::isfinite(y.values[i]) ? y.errors[i] * std::abs(y.values[i]) : 0;
  }
  return y;
}

Array extreme(BinaryOp op, const Array& x, const Shape& shape, const std::vector<int64_t>& places) {
  Array y(shape, x.dtype);
  std::ranges::fill(y.values, op == BinaryOp::Maximum ? -kInfinity : kInfinity);
  for (int64_t i = 0; i < x.size(); ++i) {
    y.values[places[i]] = formula(op, y.values[places[i]], x.values[i]);
    y.errors[places[i]] = std::max(y.errors[places[i]], x.errors[i]);
  }
  return y;
}

Array log_sum_exp(const Array& x, const Shape& shape, const std::vector<int64_t>& places) {
  Array y = extreme(BinaryOp::Maximum, x, shape, places);
  std::vector<double> sums(y.size());
  for (int64_t i = 0; i < x.size(); ++i)
    sums[places[i]] += std::exp(x.values[i] - y.values[places[i]]);
  for (int64_t i = 0; i < y.size(); ++i) {
    if (!std::isfinite(y.values[i])) continue;
    y.errors[i] += x.epsilon() * (4 + 2 * std::abs(y.values[i]) + 4 * std::log(sums[i]));
    y.values[i] += std::log(sums[i]);
  }
  return y;
}

Array shifted_to_zero(const Array& x, int64_t axis) {
  return x - reduce(ReduceOp::Max, x, {axis}, true);
}

}  // namespace

Array::Array(const Shape& shape, std::vector<double> values)
    : shape(shape), values(std::move(values)), errors(this->values.size()) {
  if (shape.numel() != size()) throw std::logic_error("the values do not fill the shape");
}

double Array::epsilon() const { return reference::epsilon(compute_type(dtype)); }

DType coarser(DType a, DType b) { return epsilon(a) >= epsilon(b) ? a : b; }

std::vector<int64_t> offsets(const Shape& shape, const Strides& strides) {
  std::vector<int64_t> result(shape.numel());
  if (result.empty()) return result;
  int64_t done = 1;
  for (int64_t axis = shape.size() - 1; axis >= 0; --axis) {
    const int64_t end = done * shape[axis];
    for (int64_t i = done; i < end; ++i) result[i] = result[i - done] + strides[axis];
    done = end;
  }
  return result;
}

Array reshape(const Array& x, const Shape& shape) {
  if (shape.numel() != x.size()) throw std::logic_error("the values do not fill the shape");
  Array y = x;
  y.shape = shape;
  return y;
}

Array broadcast_to(const Array& x, const Shape& shape) {
  if (x.shape == shape) return x;
  return gather(x, shape, offsets(shape, broadcast_strides(x.shape, shape)));
}

Array permute_dims(const Array& x, const Shape& axes) {
  Shape shape;
  Strides strides;
  for (const int64_t axis : axes) {
    shape.push_back(x.shape[axis]);
    strides.push_back(row_major(x.shape)[axis]);
  }
  return gather(x, shape, offsets(shape, strides));
}

Array matrix_transpose(const Array& x) {
  Shape axes;
  for (int64_t axis = 0; axis < x.shape.size(); ++axis) axes.push_back(axis);
  std::swap(axes[-1], axes[-2]);
  return permute_dims(x, axes);
}

Array reduce(ReduceOp op, const Array& x, const Shape& axes, bool keepdims) {
  Shape kept = x.shape;
  for (const int64_t axis : axes) kept[axis] = -1;
  Shape dropped;
  for (int64_t& size : kept) {
    if (size >= 0) dropped.push_back(size);
    size = std::abs(size);
  }
  const Shape& shape = keepdims ? kept : dropped;
  const std::vector<int64_t> places = offsets(x.shape, broadcast_strides(kept, x.shape));
  if (op == ReduceOp::Sum) return add_up(x, shape, places);
  if (op == ReduceOp::LogSumExp) return log_sum_exp(x, shape, places);
  if (op == ReduceOp::Prod) return multiply_up(x, shape, places);
  return extreme(op == ReduceOp::Max ? BinaryOp::Maximum : BinaryOp::Minimum, x, shape, places);
}

Array sum(const Array& x, const Shape& axes, bool keepdims) {
  return reduce(ReduceOp::Sum, x, axes, keepdims);
}

Array mean(const Array& x, const Shape& axes, bool keepdims) {
  double count = 1;
  for (const int64_t axis : axes) count *= static_cast<double>(x.shape[axis]);
  return sum(x, axes, keepdims) / count;
}

Array argmax(const Array& x, int64_t axis) {
  Array y(reduce(ReduceOp::Max, x, {axis}).shape, DType::Int64);
  const int64_t extent = x.shape[axis];
  const int64_t inner = row_major(x.shape)[axis];
  for (int64_t i = 0; i < y.size(); ++i) {
    const double* row = &x.values[i / inner * extent * inner + i % inner];
    int64_t best = 0;
    for (int64_t j = 1; j < extent && !std::isnan(row[best * inner]); ++j) {
      if (std::isnan(row[j * inner]) || row[j * inner] > row[best * inner]) best = j;
    }
    y.values[i] = static_cast<double>(best);
  }
  return y;
}

Array softmax(const Array& x, int64_t axis) {
  const Array terms = exp(shifted_to_zero(x, axis));
  return terms / sum(terms, {axis}, true);
}

Array log_softmax(const Array& x, int64_t axis) {
  const Array shifted = shifted_to_zero(x, axis);
  return shifted - log(sum(exp(shifted), {axis}, true));
}

Array softmax_bwd(const Array& grad, const Array& output, int64_t axis) {
  return output * (grad - sum(grad * output, {axis}, true));
}

Array index_select(const Array& x, int64_t axis, const Array& index) {
  Shape shape = x.shape;
  shape[axis] = index.size();
  return gather(x, shape, selected(x.shape, axis, index));
}

Array index_add(const Array& x, int64_t axis, const Array& index, const Array& source) {
  Array y = x + add_up(source, x.shape, selected(x.shape, axis, index));
  // Each addition rounds at the size of `x` too.
  const double additions = std::sqrt(static_cast<double>(index.size()));
  for (int64_t i = 0; i < y.size(); ++i) {
    y.errors[i] += x.epsilon() * additions * std::abs(x.values[i]);
  }
  return y;
}

}  // namespace tenfuse::reference
