#pragma once

// More reductions, whose axes are those of `sum`, and running sums and products. Where a `dtype` is
// given, `x` is converted to it first, and the result has it. Otherwise integers and bools give
// int64. Half precision accumulates in float32.

#include <cstdint>
#include <optional>

#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The sum, in `dtype`.
TENFUSE_API Tensor sum(const Tensor& x, const Axes& axis, bool keepdims,
                       std::optional<DType> dtype);
/// The product. An empty one is 1.
TENFUSE_API Tensor prod(const Tensor& x, const Axes& axis = Axes::all(), bool keepdims = false,
                        std::optional<DType> dtype = {});

/// The squared distances from the mean, added up and divided by `max(count - correction, 0)`. Needs
/// a floating dtype. PyTorch's default correction is 1.
TENFUSE_API Tensor var(const Tensor& x, const Axes& axis = Axes::all(), bool keepdims = false,
                       double correction = 0);
/// The root of `var`. Its gradient is 0 where it is 0. Call it as `tenfuse::std`, since the bare
/// name is also a namespace's.
TENFUSE_API Tensor std(const Tensor& x, const Axes& axis = Axes::all(), bool keepdims = false,
                       double correction = 0);

/// Whether no element is zero, as bool. NaN is not zero.
TENFUSE_API Tensor all(const Tensor& x, const Axes& axis = Axes::all(), bool keepdims = false);
/// Whether some element is not zero, as bool.
TENFUSE_API Tensor any(const Tensor& x, const Axes& axis = Axes::all(), bool keepdims = false);
/// How many elements are not zero, as int64.
TENFUSE_API Tensor count_nonzero(const Tensor& x, const Axes& axis = Axes::all(),
                                 bool keepdims = false);

/// Entry j along `axis` is the sum of the entries up to j. A vector needs no axis.
/// `include_initial` puts a 0 in front.
TENFUSE_API Tensor cumulative_sum(const Tensor& x, std::optional<int64_t> axis = {},
                                  std::optional<DType> dtype = {}, bool include_initial = false);
/// As `cumulative_sum`, with products, and a 1 in front.
TENFUSE_API Tensor cumulative_prod(const Tensor& x, std::optional<int64_t> axis = {},
                                   std::optional<DType> dtype = {}, bool include_initial = false);
/// Each entry minus the one before it along `axis`, `n` times over; for bools, whether they differ.
/// `prepend` and `append` are joined to `x` first.
TENFUSE_API Tensor diff(const Tensor& x, int64_t axis = -1, int64_t n = 1,
                        const Tensor& prepend = {}, const Tensor& append = {});

}  // namespace tenfuse
