#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "core/fail.hpp"
#include "expr/node.hpp"
#include "expr/slopes.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/fused.hpp"

namespace tenfuse {
namespace {

using NodeKind = ExprNode::Kind;

// Bounds the recursion of every walk, and leaves room for the derivatives of the largest
// expression.
constexpr int kMaxDepth = 8 * kMaxExprNodes;
constexpr int kSmallestExponent = -2;
constexpr int kLargestExponent = 4;

void visit_once(const ExprNode& node, std::unordered_set<const ExprNode*>& seen,
                const std::function<void(const ExprNode&)>& visit) {
  if (!seen.insert(&node).second) return;
  for (const Expr& argument : node.arguments) visit_once(argument.node(), seen, visit);
  visit(node);
}

Expr make_expr(ExprNode node) {
  for (const Expr& argument : node.arguments) {
    if (argument.node().kind == NodeKind::Reduce) {
      fail<InvalidArgument>(name(argument.node().reduction),
                            "a reduced value is complete only after the kernel, so the function "
                            "cannot use it; return it, and pass it to a second call");
    }
    node.depth = std::max(node.depth, argument.node().depth + 1);
  }
  if (node.depth > kMaxDepth) {
    fail<InvalidArgument>("expression", "too many operations; the limit is ", kMaxExprNodes,
                          ", so split the function over several calls");
  }
  return Expr(std::make_shared<const ExprNode>(std::move(node)));
}

/// `condition`, or that `bound` is NaN. A plain number is spared the test.
Expr or_nan(const Expr& condition, const Expr& bound) {
  const ExprNode& node = bound.node();
  if (node.kind == NodeKind::Constant && !std::isnan(node.constant.to_double())) return condition;
  return condition + not_equal(bound, bound);
}

}  // namespace

Expr::Expr(Scalar constant) : Expr(make_expr({.kind = NodeKind::Constant, .constant = constant})) {}

Expr Expr::operand(int index) {
  if (index < 0) fail<InvalidArgument>("expression", "operand ", index, " is negative");
  return make_expr({.kind = NodeKind::Operand, .operand = index});
}

Expr Expr::astype(DType dtype) const {
  return make_expr({.kind = NodeKind::Cast, .dtype = dtype, .arguments = {*this}});
}

Expr Expr::detach() const { return make_expr({.kind = NodeKind::Detach, .arguments = {*this}}); }

Expr unary(UnaryOp op, const Expr& x) {
  return make_expr({.kind = NodeKind::Unary, .unary = op, .arguments = {x}});
}

Expr binary(BinaryOp op, const Expr& a, const Expr& b) {
  return make_expr({.kind = NodeKind::Binary, .binary = op, .arguments = {a, b}});
}

Expr where(const Expr& condition, const Expr& a, const Expr& b) {
  return make_expr({.kind = NodeKind::Select, .arguments = {condition, a, b}});
}

// Not maximum and minimum, which would halve the gradient at a bound.
Expr clip(const Expr& x, const Expr& low, const Expr& high) {
  const Expr raised = where(or_nan(x < low, low), low, x);
  return where(or_nan(raised > high, high), high, raised);
}

Expr random_uniform(const Expr& key, const Expr& counter, DType dtype) {
  const DType type = dtype == DType::Float64 ? dtype : DType::Float32;
  return make_expr({.kind = NodeKind::Random, .dtype = type, .arguments = {key, counter}});
}

Expr random_word(const Expr& key, const Expr& counter) {
  return make_expr({.kind = NodeKind::Random, .dtype = DType::Int64, .arguments = {key, counter}});
}

Expr reduce(ReduceOp op, const Expr& x, int64_t axis, bool keepdims) {
  if (op == ReduceOp::Prod)
    fail<InvalidArgument>(name(op), "a fused function reduces by sum, max, min or logsumexp");
  if (axis != -1 && axis != -2)
    fail<InvalidArgument>(name(op), "a fused function reduces along axis -1 or -2, not ", axis);
  return make_expr({.kind = NodeKind::Reduce,
                    .arguments = {x},
                    .reduction = op,
                    .axis = static_cast<int>(axis),
                    .keepdims = keepdims});
}

void for_each_node(std::span<const Expr> roots, const std::function<void(const ExprNode&)>& visit) {
  std::unordered_set<const ExprNode*> seen;
  for (const Expr& root : roots) visit_once(root.node(), seen, visit);
}

std::optional<int> small_exponent(const Scalar& exponent) {
  const double value = exponent.to_double();
  const bool small = value >= kSmallestExponent && value <= kLargestExponent;
  // x^0 is left to pow, so that it has a gradient: zero.
  if (!small || value != std::trunc(value) || value == 0) return std::nullopt;
  return static_cast<int>(value);
}

std::optional<int> small_exponent(const ExprNode& node) {
  if (node.kind != NodeKind::Binary || node.binary != BinaryOp::Pow) return std::nullopt;
  const ExprNode& exponent = node.arguments[1].node();
  return exponent.kind == NodeKind::Constant ? small_exponent(exponent.constant) : std::nullopt;
}

Expr with_arguments(const ExprNode& node, std::vector<Expr> arguments) {
  ExprNode copy = node;
  copy.arguments = std::move(arguments);
  return make_expr(std::move(copy));
}

Expr substitute(const Expr& root, int operand, const Expr& replacement) {
  std::unordered_map<const ExprNode*, Expr> rewritten;
  for_each_node({&root, 1}, [&](const ExprNode& node) {
    std::vector<Expr> arguments;
    arguments.reserve(node.arguments.size());
    for (const Expr& argument : node.arguments) arguments.push_back(rewritten.at(&argument.node()));
    const bool matches = node.kind == NodeKind::Operand && node.operand == operand;
    rewritten.emplace(&node, matches ? replacement : with_arguments(node, std::move(arguments)));
  });
  return rewritten.at(&root.node());
}

std::vector<Expr> hoist_constants(std::span<const Expr> roots, int first_operand,
                                  std::vector<Scalar>& numbers) {
  std::unordered_map<const ExprNode*, Expr> rewritten;
  for_each_node(roots, [&](const ExprNode& node) {
    if (node.kind == NodeKind::Constant) {
      rewritten.emplace(&node, Expr::operand(first_operand + static_cast<int>(numbers.size())));
      numbers.push_back(node.constant);
      return;
    }
    ExprNode copy = node;
    const size_t count = small_exponent(node) ? 1 : node.arguments.size();
    for (size_t i = 0; i < count; ++i) copy.arguments[i] = rewritten.at(&node.arguments[i].node());
    rewritten.emplace(&node, make_expr(std::move(copy)));
  });
  std::vector<Expr> results;
  for (const Expr& root : roots) results.push_back(rewritten.at(&root.node()));
  return results;
}

}  // namespace tenfuse
