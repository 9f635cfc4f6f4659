#pragma once

// The loops that are compiled once for each instruction set. The functions here return those of
// `hardware().isa`. Everything that plans, splits or threads work is ordinary code above them.

#include <array>
#include <limits>

#include "cpu/matrix.hpp"
#include "tenfuse/scalar_op.hpp"

namespace tenfuse::cpu {

/// The lanes of the widest vector.
inline constexpr int64_t kChunk = 16;

using Arguments = std::array<const Matrix*, 3>;

/// Computes dense rows whose length is a multiple of `kChunk`. An argument has dense rows too,
/// unless the op takes several: then a column step of 0 means that each row is one chunk, to be
/// repeated. The result may be the same memory as an argument.
using ElementwiseKernel = void (*)(const Matrix& result, const Arguments& arguments, Extent extent);

ElementwiseKernel unary_kernel(UnaryOp op, DType type);
/// `type` is that of the arguments.
ElementwiseKernel binary_kernel(BinaryOp op, DType type);
/// `outer(inner(a, b), c)` in float32, or `outer(c, inner(a, b))` if `is_second`, with both results
/// rounded. Null unless each op adds, subtracts or multiplies.
ElementwiseKernel fused_pair_kernel(BinaryOp inner, BinaryOp outer, bool is_second);
/// Steps through the numbers of `dtype`, which it takes and gives in their `compute_type`.
ElementwiseKernel next_after_kernel(DType dtype);
ElementwiseKernel select_kernel(DType type);
ElementwiseKernel random_kernel(DType type);
/// Takes rows of any length, which do not overlap. It widens a dtype to its `compute_type`, narrows
/// float32 to a float, or turns a compute type into another, an integer or a bool.
ElementwiseKernel conversion_kernel(DType from, DType to);

struct MovementKernels {
  /// Between any strides, for dtypes of one size.
  void (*copy)(const Matrix& source, const Matrix& target, Extent extent);
  /// Dense rows of one dtype, each filled up with zeros to whole cache lines.
  void (*copy_lines)(const Matrix& source, const Matrix& target, Extent extent);
  /// Joins each 2 dense rows of 16 bits, or 4 of 8, into a row of words. `extent` is the target's.
  void (*interleave)(const Matrix& source, const Matrix& target, Extent extent);
};
const MovementKernels& movement_kernels();

/// What a fold of `type` runs in: float64 or int64.
constexpr DType total_type(DType type) { return is_floating(type) ? DType::Float64 : DType::Int64; }

/// `values` are dense rows of a compute type, and are combined with what `totals` already holds.
using FoldKernel = void (*)(const Matrix& values, Extent extent, void* totals);

struct FoldKernels {
  /// One total per column. It takes the rows strictly in order.
  FoldKernel down;
  /// One total per row.
  FoldKernel along;
};
FoldKernels fold_kernels(ReduceOp op, DType type);

/// Keeps in `best` (of the `total_type`) and `index` each column's first NaN, else its first
/// largest value. `first` is the index of row 0; a row of index 0 starts the search.
using ArgmaxKernel = void (*)(const Matrix& values, Extent extent, int64_t first, void* best,
                              int64_t* index);
ArgmaxKernel argmax_kernel(DType type);

/// What the pieces of a line have come to so far. Backward has only a total.
struct SoftmaxSummary {
  double largest = -std::numeric_limits<double>::infinity();
  double total = 0;
};

struct SoftmaxKernels {
  /// Over each dense row, in the tensors' dtype. Forward takes {input}, and backward {grad,
  /// output}; `result` may be the first of them. `buffer` holds a row of the compute type, rounded
  /// up to `kSoftmaxPadding`.
  void (*along)(const Matrix& result, const Arguments& arguments, Extent extent, void* buffer);
  /// Down each column, in the compute type. `result` is the first argument.
  ElementwiseKernel down;
  /// The two passes over a piece of long lines, which are dense rows of the compute type with a
  /// summary each. `finish` writes over the first argument.
  void (*summarize)(const Arguments& arguments, Extent extent, SoftmaxSummary* summaries);
  void (*finish)(const Arguments& arguments, Extent extent, const SoftmaxSummary* summaries);
};
inline constexpr int64_t kSoftmaxPadding = 64;
SoftmaxKernels softmax_kernels(DType dtype, bool backward, bool log);

}  // namespace tenfuse::cpu
