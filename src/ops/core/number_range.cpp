#include "ops/core/number_range.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "core/fail.hpp"
#include "ops/core/launch.hpp"

namespace tenfuse {
namespace {

using Kind = ExprNode::Kind;

/// These compute in int32, which holds more than they can store.
bool is_byte(DType dtype) { return dtype == DType::Int8 || dtype == DType::UInt8; }
int64_t lowest(DType byte) { return byte == DType::Int8 ? INT8_MIN : 0; }
int64_t highest(DType byte) { return byte == DType::Int8 ? INT8_MAX : UINT8_MAX; }

/// An unsigned number of 2^63 or more has become a negative int64.
void check_not_wrapped(const char* op, const Scalar& number) {
  if (number.dtype() == DType::Int64 && number.to_double() > 0 && number.to_int64() < 0) {
    fail<InvalidArgument>(op, static_cast<uint64_t>(number.to_int64()),
                          " does not fit in int64; give it as a float");
  }
}

/// Finds the numbers that an expression can give, unchanged, as a byte.
class Selections {
 public:
  Selections(const char* op, std::span<const Operand> operands, std::span<const OperandType> types)
      : op_(op), operands_(operands), typing_(types) {}

  void check(const ExprNode& node) {
    const std::vector<Expr>& arguments = node.arguments;
    if (node.kind == Kind::Select) {
      if (!is_never(arguments[0])) check_beside(arguments[1], arguments[2], true, true);
      check_beside(arguments[2], arguments[1], true, true);
    } else if (node.kind == Kind::Binary &&
               (node.binary == BinaryOp::Maximum || node.binary == BinaryOp::Minimum)) {
      const bool takes_larger = node.binary == BinaryOp::Maximum;
      check_beside(arguments[0], arguments[1], !takes_larger, takes_larger);
      check_beside(arguments[1], arguments[0], !takes_larger, takes_larger);
    }
  }

 private:
  std::optional<int64_t> integer_of(const Expr& value) {
    const ExprNode& node = value.node();
    if (node.kind != Kind::Operand ||
        typing_.operand(node.operand).kind != OperandType::Kind::Number)
      return std::nullopt;
    const Scalar& number = operands_[node.operand].number();
    return number.dtype() == DType::Int64 ? std::optional(number.to_int64()) : std::nullopt;
  }

  void check_beside(const Expr& value, const Expr& other, bool wins_below, bool wins_above) {
    const std::optional<int64_t> number = integer_of(value);
    const DType dtype = typing_(other).dtype;
    if (!number || !is_byte(dtype)) return;
    if ((wins_below && *number < lowest(dtype)) || (wins_above && *number > highest(dtype)))
      check_in_range(op_, *number, dtype);
  }

  /// As for a bound of `clip` that no element can cross.
  bool is_never(const Expr& condition) {
    const ExprNode& node = condition.node();
    if (node.kind != Kind::Binary) return false;
    const Expr &left = node.arguments[0], &right = node.arguments[1];
    if (node.binary == BinaryOp::Add) return is_never(left) && is_never(right);
    const std::optional<int64_t> bound = integer_of(right);
    if (!bound) return false;
    if (node.binary == BinaryOp::NotEqual) return integer_of(left) == bound;
    const DType dtype = typing_(left).dtype;
    return is_byte(dtype) && ((node.binary == BinaryOp::Less && *bound <= lowest(dtype)) ||
                              (node.binary == BinaryOp::Greater && *bound >= highest(dtype)));
  }

  const char* op_;
  std::span<const Operand> operands_;
  Typing typing_;
};

}  // namespace

bool holds(DType dtype, const Scalar& number) {
  int64_t element = 0;
  number.store(&element, dtype);
  return Scalar::load(&element, dtype).to_double() == std::trunc(number.to_double());
}

void check_in_range(const char* op, const Scalar& number, DType dtype) {
  check_not_wrapped(op, number);
  if (is_integer(dtype) && !holds(dtype, number)) {
    fail<InvalidArgument>(op, number, " does not fit in ", dtype, "; use a dtype that holds it");
  }
}

void check_numbers(const char* op, const Formula& formula, std::span<const Operand> operands,
                   std::optional<DType> accumulator) {
  bool all_fit_any_byte = true;
  for (const Operand& operand : operands) {
    if (operand.is_tensor() || operand.number().dtype() != DType::Int64) continue;
    check_not_wrapped(op, operand.number());
    all_fit_any_byte &= operand.number().to_int64() >> 7 == 0;
  }
  if (all_fit_any_byte ||
      std::ranges::none_of(program_for(formula, operands, accumulator).instructions(), is_byte,
                           &Instruction::dtype)) {
    return;
  }
  std::vector<OperandType> types(operands.size());
  std::ranges::transform(operands, types.begin(), type_of);
  if (accumulator) types[0] = {OperandType::Kind::Accumulator, *accumulator};
  std::vector<Expr> roots;
  for (const Result& result : formula.results()) roots.push_back(result.value);
  Selections selections(op, operands, types);
  for_each_node(roots, [&](const ExprNode& node) { selections.check(node); });
}

}  // namespace tenfuse
