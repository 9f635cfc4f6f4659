#pragma once

// A tensor's elements as a set. The two zeros are equal, and NaN equals nothing. Indices and counts
// are int64. They wait for the device, and only `isin` can be part of a captured graph.

#include <cstdint>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// What a `unique_` function found. What it was not asked for is undefined.
struct Unique {
  /// In ascending order, with no gradient.
  Tensor values{};
  /// Where each first comes, in row-major order.
  Tensor indices{};
  /// For each element, the index of its value.
  Tensor inverse_indices{};
  Tensor counts{};
};

/// The distinct values.
TENFUSE_API Tensor unique_values(const Tensor& x);
/// The distinct values and their counts.
TENFUSE_API Unique unique_counts(const Tensor& x);
/// The distinct values and the inverse indices.
TENFUSE_API Unique unique_inverse(const Tensor& x);
/// Every member of Unique.
TENFUSE_API Unique unique_all(const Tensor& x);

/// Whether each of `x1` is among `x2`, or with `invert` is not, as bool. One may be a number.
TENFUSE_API Tensor isin(const Operand& x1, const Operand& x2, bool invert = false);

/// How often each number from 0 to the largest, or to `minlength - 1`, is in the integer vector
/// `x`; or the differentiable `sum` of its `weights`. A negative one throws InvalidArgument.
TENFUSE_API Tensor bincount(const Tensor& x, const Tensor& weights = {}, int64_t minlength = 0);

}  // namespace tenfuse
