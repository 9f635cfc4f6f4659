#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "tenfuse/expr.hpp"

namespace tenfuse {

struct detail::ExprNode {
  enum class Kind : uint8_t {
    Operand,
    Constant,
    Unary,
    Binary,
    Select,
    Cast,
    Detach,
    Random,
    Reduce
  };

  Kind kind;
  UnaryOp unary{};
  BinaryOp binary{};
  /// Of a Cast or a Random.
  DType dtype{};
  int operand = 0;
  Scalar constant{};
  std::vector<Expr> arguments{};
  int depth = 0;
  /// Of a Reduce, which is never an argument. `axis` is -1 or -2.
  ReduceOp reduction{};
  int axis = 0;
  bool keepdims = false;
};

using detail::ExprNode;

/// All of `random_bits(key, counter)`, as an int64.
Expr random_word(const Expr& key, const Expr& counter);

/// Calls `visit` once for each node below `roots`, arguments first.
void for_each_node(std::span<const Expr> roots, const std::function<void(const ExprNode&)>& visit);

/// The exponent, if it is one of the few that become multiplications, and so are part of a kernel
/// rather than its argument.
std::optional<int> small_exponent(const Scalar& exponent);
/// The exponent of a power whose exponent is such a constant.
std::optional<int> small_exponent(const ExprNode& node);

/// `roots` with each constant turned into an operand, numbered from `first_operand` and appended to
/// `numbers`. Expressions that differ only in their constants thus share one kernel.
std::vector<Expr> hoist_constants(std::span<const Expr> roots, int first_operand,
                                  std::vector<Scalar>& numbers);

}  // namespace tenfuse
