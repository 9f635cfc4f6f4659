#pragma once

#include <span>
#include <unordered_map>

#include "expr/node.hpp"

namespace tenfuse {

/// What an expression's operand turns out to be.
struct OperandType {
  enum class Kind : uint8_t { Tensor, ZeroDim, Number, Accumulator, Position };

  Kind kind = Kind::Tensor;
  /// For the accumulator, the dtype of the bare matmul.
  DType dtype = DType::Float32;

  bool operator==(const OperandType&) const = default;
};

/// A value's dtype, and its say in promotion. As in PyTorch, a weaker value decides only where it
/// is of a higher kind: floating over integer over bool.
struct ValueType {
  enum class Strength : uint8_t { Number, ZeroDim, Tensor };

  DType dtype;
  Strength strength;

  bool is_number() const { return strength == Strength::Number; }
};

ValueType promote(ValueType a, ValueType b);
/// 2 for floating, 1 for integer, 0 for bool.
int kind_rank(DType dtype);

/// Infers the types of the nodes of expressions over the given operands.
class Typing {
 public:
  explicit Typing(std::span<const OperandType> operands) : operands_(operands) {}

  /// Throws DTypeMismatch for an op that a dtype lacks.
  ValueType operator()(const Expr& expr);
  const OperandType& operand(int index) const;

 private:
  ValueType infer(const ExprNode& node);

  std::span<const OperandType> operands_;
  std::unordered_map<const ExprNode*, ValueType> known_;
};

}  // namespace tenfuse
