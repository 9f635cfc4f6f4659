#pragma once

// A user's `score_mod` or `mask_mod`, as it was written.

#include <vector>

#include "expr/node.hpp"
#include "tenfuse/ops/attention.hpp"

namespace tenfuse::attention {

/// A call of `at`.
struct Load {
  Tensor tensor;
  std::vector<Expr> indices;
  /// The operand that stands for the element.
  Expr element;
};

/// Operand 0 of `value` is the score, the next four are its indices, and the rest are the loads.
struct Trace {
  static constexpr int kFirstIndex = 1, kFirstLoad = 5;

  Expr value = 0;
  std::vector<Load> loads{};

  /// The axis of the scores that `node` is the index of; -1 for any other node.
  static int axis_of(const ExprNode& node);
  /// Null unless `node` is a load.
  const Load* load_of(const ExprNode& node) const;
  std::vector<Tensor> tensors() const;
};

Trace trace(const char* op, const ScoreMod& function);
Trace trace(const char* op, const MaskMod& function);

/// Takes the terms `q_index >= kv_index` out of a mask's conjunction. Returns whether it had any.
bool take_causal(Trace& mask);
/// Whether `value` is the constant true.
bool is_true(const Expr& value);

}  // namespace tenfuse::attention
