#include "expr/typing.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "expr/op_table.hpp"

namespace tenfuse {
namespace {

using Strength = ValueType::Strength;

ValueType number_type(DType dtype) {
  return {is_floating(dtype) ? DType::Float32 : dtype, Strength::Number};
}

ValueType as_floating(ValueType type) {
  return {is_floating(type.dtype) ? type.dtype : DType::Float32, type.strength};
}

void check_not_bool(std::string_view op, ValueType type) {
  if (type.dtype == DType::Bool) {
    fail<DTypeMismatch>(op, "bool has no such op; use a comparison, or convert it with astype");
  }
}

}  // namespace

int kind_rank(DType dtype) { return is_floating(dtype) ? 2 : is_integer(dtype) ? 1 : 0; }

ValueType promote(ValueType a, ValueType b) {
  if (a.strength < b.strength) std::swap(a, b);
  const bool both_count = a.strength == b.strength || kind_rank(b.dtype) > kind_rank(a.dtype);
  return {both_count ? promote_types(a.dtype, b.dtype) : a.dtype, a.strength};
}

const OperandType& Typing::operand(int index) const {
  if (index >= std::ssize(operands_)) {
    fail<InvalidArgument>("expression", "it reads operand ", index, " of ", operands_.size());
  }
  return operands_[index];
}

ValueType Typing::operator()(const Expr& expr) {
  if (const auto found = known_.find(&expr.node()); found != known_.end()) return found->second;
  const ValueType type = infer(expr.node());
  known_.emplace(&expr.node(), type);
  return type;
}

ValueType Typing::infer(const ExprNode& node) {
  const auto argument = [&](size_t index) { return (*this)(node.arguments[index]); };
  switch (node.kind) {
    case ExprNode::Kind::Operand: {
      const auto [kind, dtype] = operand(node.operand);
      if (kind == OperandType::Kind::Number) return number_type(dtype);
      return {dtype, kind == OperandType::Kind::ZeroDim ? Strength::ZeroDim : Strength::Tensor};
    }
    case ExprNode::Kind::Constant:
      return number_type(node.constant.dtype());
    case ExprNode::Kind::Unary:
      if (node.unary == UnaryOp::Negative) check_not_bool(name(node.unary), argument(0));
      return row_of(node.unary).runs_on_integers ? argument(0) : as_floating(argument(0));
    case ExprNode::Kind::Binary: {
      const ValueType common = promote(argument(0), argument(1));
      if (node.binary == BinaryOp::Subtract) check_not_bool(name(node.binary), common);
      if (is_comparison(node.binary)) return {DType::Bool, common.strength};
      return node.binary == BinaryOp::Divide ? as_floating(common) : common;
    }
    case ExprNode::Kind::Select: {
      const ValueType common = promote(argument(1), argument(2));
      return {common.dtype, std::max(common.strength, argument(0).strength)};
    }
    case ExprNode::Kind::Cast:
      return {node.dtype, std::max(argument(0).strength, Strength::ZeroDim)};
    case ExprNode::Kind::Random:
      break;
  }
  return {node.dtype, Strength::Tensor};
}

}  // namespace tenfuse
