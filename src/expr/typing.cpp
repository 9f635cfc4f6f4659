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

/// The type of an op's result, given the one that its arguments promote to.
template <class Row>
ValueType result_type(const Row& row, ValueType common) {
  const bool needs_number = row.domain == Domain::Numbers || row.domain == Domain::Integers;
  if (needs_number && common.dtype == DType::Bool) {
    fail<DTypeMismatch>(row.name,
                        "bool has no such op; use a comparison, or convert it with astype");
  }
  const bool needs_bits = row.domain == Domain::Bits || row.domain == Domain::Integers;
  if (needs_bits && is_floating(common.dtype)) {
    fail<DTypeMismatch>(row.name, common.dtype,
                        " has no such op; convert it to an integer with astype");
  }
  if (row.domain == Domain::Tests) common.dtype = DType::Bool;
  if (row.domain == Domain::Floats && !is_floating(common.dtype)) common.dtype = DType::Float32;
  return common;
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
      return result_type(row_of(node.unary), argument(0));
    case ExprNode::Kind::Binary: {
      const ValueType common = promote(argument(0), argument(1));
      if (is_comparison(node.binary)) return {DType::Bool, common.strength};
      return result_type(row_of(node.binary), common);
    }
    case ExprNode::Kind::Select: {
      const ValueType common = promote(argument(1), argument(2));
      return {common.dtype, std::max(common.strength, argument(0).strength)};
    }
    case ExprNode::Kind::Cast:
      return {node.dtype, std::max(argument(0).strength, Strength::ZeroDim)};
    case ExprNode::Kind::Reduce:
      fail<InvalidArgument>(name(node.reduction),
                            "only a result of fused_matmul or fused_map can be reduced");
    case ExprNode::Kind::Detach:
      return argument(0);
    case ExprNode::Kind::Random:
      break;
  }
  return {node.dtype, Strength::Tensor};
}

}  // namespace tenfuse
