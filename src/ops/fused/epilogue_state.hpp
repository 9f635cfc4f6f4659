#pragma once

#include "expr/compile.hpp"
#include "tenfuse/ops/fused.hpp"

namespace tenfuse {

/// Each value as a result in its own dtype.
Results as_results(const std::vector<Expr>& values);

struct detail::EpilogueState {
  EpilogueState(int arity, const std::vector<Expr>& results);

  /// The formula's operands but for an accumulator: the `given` ones, checked, and then `numbers`.
  std::vector<Operand> complete(const char* op, std::span<const Operand> given,
                                bool after_gemm) const;

  int arity;
  std::vector<Expr> traced;
  /// The constants of `traced`, which `formula` takes as its last operands.
  std::vector<Scalar> numbers;
  Formula formula;
};

}  // namespace tenfuse
