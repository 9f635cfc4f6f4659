#pragma once

#include <memory>

#include "tenfuse/scalar.hpp"
#include "tenfuse/scalar_op.hpp"

namespace tenfuse {

namespace detail {
struct ExprNode;
}

/// The most operations in one expression. A larger one throws InvalidArgument.
inline constexpr int kMaxExprNodes = 256;

/// An immutable expression over one element of each operand. The functions and operators of
/// `ops/elementwise.hpp` build one when given an Expr in place of a tensor. It gets its types when
/// it meets its operands, by the same promotion rules as tensors, but half precision is not rounded
/// between steps.
class TENFUSE_API Expr {
 public:
  Expr(Scalar constant);
  template <Number T>
  Expr(T constant) : Expr(Scalar(constant)) {}
  explicit Expr(std::shared_ptr<const detail::ExprNode> node) : node_(std::move(node)) {}

  /// The element of the `index`th operand.
  static Expr operand(int index);

  /// Rounds to `dtype`.
  Expr astype(DType dtype) const;
  /// The same value, through which no gradient passes.
  Expr detach() const;

  template <class T>
  requires std::same_as<T, bool>
  explicit operator T() const {
    static_assert(sizeof(T) == 0, "an Expr has no value to branch on: use where(condition, a, b)");
    return false;
  }

  /// For the library's own layers.
  const detail::ExprNode& node() const { return *node_; }

 private:
  std::shared_ptr<const detail::ExprNode> node_;
};

TENFUSE_API Expr unary(UnaryOp op, const Expr& x);
TENFUSE_API Expr binary(BinaryOp op, const Expr& a, const Expr& b);
TENFUSE_API Expr activate(Activation activation, const Expr& x);
/// A number in [0, 1) that depends on the two integers alone: float64 if `dtype` is, else float32.
TENFUSE_API Expr random_uniform(const Expr& key, const Expr& counter, DType dtype = DType::Float32);

}  // namespace tenfuse
