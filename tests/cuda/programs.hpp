#pragma once

#include <vector>

#include "expr/compile.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse::test {

/// `results` for tensor operands of `dtypes`.
inline Program program_of(const Results& results, const std::vector<DType>& dtypes) {
  std::vector<OperandType> types;
  types.reserve(dtypes.size());
  for (const DType dtype : dtypes) types.push_back({.dtype = dtype});
  return compile(results, types);
}

/// The product of two tensors, with its sums over the rows and over the columns.
inline Program product_with_sums(DType dtype) {
  const Expr product = Expr::operand(0) * Expr::operand(1);
  return program_of(
      {{product}, {product, dtype, ReduceAxis::Rows}, {product, dtype, ReduceAxis::Columns}},
      {dtype, dtype});
}

}  // namespace tenfuse::test
