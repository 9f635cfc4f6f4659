#pragma once

// Sums of products, on the GEMM. Dtypes promote, and then give what `matmul` gives. An operand is
// copied only if its summed axes have no one stride, or its free axes lie in short runs. The result
// may be a permuted view. All are differentiable, and throw InvalidArgument and ShapeMismatch.

#include <cstdint>
#include <string_view>
#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// Einstein's notation, as in "bij,bjk->bik": a letter for each axis, and a sum over those that the
/// result lacks. A letter twice in one operand takes a diagonal. "..." stands for the other axes.
/// Sizes of 1 broadcast. With no "->", the result has the ellipsis and then the letters that occur
/// once, in ASCII order. Up to five operands are multiplied in the order with the fewest
/// operations; of more, the cheapest pair goes first.
TENFUSE_API Tensor einsum(std::string_view equation, const std::vector<Tensor>& operands);

/// Sums over the last `axes` axes of `x1` and the first of `x2`. The result has the others.
TENFUSE_API Tensor tensordot(const Tensor& x1, const Tensor& x2, int64_t axes = 2);
/// Sums over each axis `axes1[i]` of `x1` with `axes2[i]` of `x2`.
TENFUSE_API Tensor tensordot(const Tensor& x1, const Tensor& x2, const Shape& axes1,
                             const Shape& axes2);

/// The dot products of the vectors along `axis` of each. The other axes broadcast.
TENFUSE_API Tensor vecdot(const Tensor& x1, const Tensor& x2, int64_t axis = -1);

}  // namespace tenfuse
