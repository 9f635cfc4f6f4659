#pragma once

#include "ops/core/fused_pair.hpp"
#include "tenfuse/ops/fused.hpp"

namespace tenfuse {

/// Each value as a result in its own dtype.
Results as_results(const std::vector<Expr>& values);

struct detail::EpilogueState {
  EpilogueState(int arity, const std::vector<Expr>& results);

  /// The formula's operands but for an accumulator: the `given` ones, checked, and then `numbers`.
  std::vector<Operand> complete(const char* op, std::span<const Operand> given,
                                bool after_gemm) const;
  /// The validated call. A map has no `a` or `b`.
  ProgramCall call(const Tensor& a, const Tensor& b, std::span<const Operand> given) const;
  /// The call's output `index` as the function asked for it: a reduced axis may be dropped.
  Tensor as_result(size_t index, const Tensor& output) const;
  /// The inverse, also for a gradient. `result` may be undefined.
  Tensor as_output(size_t index, const Tensor& result) const;
  bool has_reduced_result() const;

  int arity;
  std::vector<Expr> traced;
  /// The constants of `traced`, which `formula` takes as its last operands.
  std::vector<Scalar> numbers;
  Formula formula;
};

}  // namespace tenfuse
