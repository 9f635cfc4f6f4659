#include "expr/compile.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "expr/op_table.hpp"
#include "expr/program_data.hpp"

namespace tenfuse {
namespace {

using Kind = Instruction::Kind;

bool is_narrow(DType dtype) { return dtype != compute_type(dtype); }

bool is_commutative(BinaryOp op) {
  return op == BinaryOp::Add || op == BinaryOp::Multiply || op == BinaryOp::Equal ||
         op == BinaryOp::NotEqual;
}

DType default_dtype(const Result& result, DType of_terms) {
  if (result.axis == ReduceAxis::None) return of_terms;
  if (is_floating(of_terms)) return compute_type(of_terms);
  if (result.op == ReduceOp::LogSumExp) return DType::Float32;
  return result.op == ReduceOp::Sum || result.op == ReduceOp::Prod ? DType::Int64 : of_terms;
}

/// Turns expressions into instructions. Each method returns an instruction's index.
class Compiler {
 public:
  explicit Compiler(std::span<const OperandType> operands)
      : typing_(operands), operands_(operands) {}

  Program compile(std::span<const Result> results) {
    std::vector<ProgramOutput> outputs;
    for (const Result& result : results) {
      const DType dtype = result.dtype.value_or(default_dtype(result, typing_(result.value).dtype));
      int index = cast(result.value, result.axis == ReduceAxis::None ? dtype : compute_type(dtype));
      if (result.axis == ReduceAxis::None && dtype != DType::Bool)
        index = leave_to_the_store(index, dtype);
      outputs.push_back({index, dtype, result.axis, result.op});
    }
    return builder_.finish(std::move(outputs), operands_);
  }

 private:
  /// The value of `expr` as `type`, a compute type. Numbers, and arithmetic on numbers alone, are
  /// taken in that type from the start, so that 0.1 beside a float64 is not rounded to float32.
  int value(const Expr& expr, DType type) {
    const ValueType own = typing_(expr);
    const bool is_leaf = expr.node().arguments.empty();
    if (own.is_number() && (is_leaf || kind_rank(own.dtype) == kind_rank(type)))
      return emit(expr, type);
    return convert(emit(expr, own.dtype), type);
  }

  /// The value of `expr`, rounded to `dtype`.
  int cast(const Expr& expr, DType dtype) {
    if (!is_narrow(dtype)) return value(expr, dtype);
    const DType own = typing_(expr).dtype;
    // Only the cast to bool must see what a narrower compute type would lose.
    return convert(value(expr, compute_type(dtype == DType::Bool ? own : dtype)), dtype);
  }

  int emit(const Expr& expr, DType dtype) {
    const std::pair key(&expr.node(), dtype);
    if (const auto found = emitted_.find(key); found != emitted_.end()) return found->second;
    return emitted_[key] = emit_new(expr.node(), dtype);
  }

  int emit_new(const ExprNode& node, DType dtype) {
    const DType type = compute_type(dtype);
    const std::vector<Expr>& arguments = node.arguments;
    switch (node.kind) {
      case ExprNode::Kind::Operand:
        return operand(node.operand, dtype);
      case ExprNode::Kind::Constant:
        return constant(node.constant, dtype);
      case ExprNode::Kind::Unary:
        return row_of(node.unary).domain == Domain::Tests ? test(node) : unary(node, dtype);
      case ExprNode::Kind::Binary:
        return is_comparison(node.binary) ? comparison(node) : binary(node, dtype);
      case ExprNode::Kind::Select:
        return add({.kind = Kind::Select,
                    .arguments = {cast(arguments[0], DType::Bool), value(arguments[1], type),
                                  value(arguments[2], type)}},
                   dtype);
      case ExprNode::Kind::Cast:
        return cast(arguments[0], dtype);
      case ExprNode::Kind::Detach:
        return detached(arguments[0], dtype);
      case ExprNode::Kind::Reduce:  // Typing has refused it.
      case ExprNode::Kind::Random:
        break;
    }
    return add(
        {.kind = Kind::Random,
         .arguments = {value(arguments[0], DType::Int64), value(arguments[1], DType::Int64), -1}},
        dtype);
  }

  int detached(const Expr& expr, DType dtype) {
    const int index = emit(expr, dtype);
    if (!is_floating(dtype) || typing_(expr).is_number()) return index;
    return add({.kind = Kind::Cast, .arguments = {index, -1, -1}}, builder_[index].type);
  }

  int operand(int index, DType dtype) {
    if (operands_[index].kind == OperandType::Kind::Number) {
      return add({.kind = Kind::Scalar, .slot = index}, compute_type(dtype));
    }
    return add({.kind = Kind::Input, .slot = index}, dtype);
  }

  int constant(Scalar number, DType dtype) {
    int64_t element = 0;
    number.store(&element, dtype);
    number = Scalar::load(&element, dtype);
    if (dtype == DType::Bool) number = number.to_int64();
    return add({.kind = Kind::Constant, .constant = number}, compute_type(dtype));
  }

  int unary(const ExprNode& node, DType dtype) {
    const int x = value(node.arguments[0], compute_type(dtype));
    if (row_of(node.unary).domain == Domain::Rounding && !is_floating(dtype)) return x;
    if (node.unary == UnaryOp::BitwiseInvert && dtype == DType::Bool) {
      return combine(BinaryOp::Equal, x, constant(0, dtype), dtype);
    }
    return arithmetic({.kind = Kind::Unary, .unary = node.unary, .arguments = {x, -1, -1}}, dtype);
  }

  /// A test gives 0 or 1 in its argument's type, so that no unary instruction changes type.
  int test(const ExprNode& node) {
    const ValueType own = typing_(node.arguments[0]);
    const DType type = own.dtype == DType::Float64 ? own.dtype : DType::Float32;
    return convert(unary(node, type), DType::Bool);
  }

  int binary(const ExprNode& node, DType dtype) {
    if (node.binary == BinaryOp::NextAfter) {
      const int from = cast(node.arguments[0], dtype);
      return combine(node.binary, from, cast(node.arguments[1], dtype), dtype);
    }
    const int left = value(node.arguments[0], compute_type(dtype));
    const std::optional<int> exponent = small_exponent(node);
    if (exponent && (*exponent > 0 || is_floating(dtype))) return power(left, *exponent, dtype);
    return combine(node.binary, left, value(node.arguments[1], compute_type(dtype)), dtype);
  }

  int power(int base, int exponent, DType dtype) {
    // The reciprocal comes first, which keeps the derivative's intermediate values in range.
    if (exponent < 0) base = combine(BinaryOp::Divide, constant(1, dtype), base, dtype);
    if (std::abs(exponent) == 1) return base;
    const int half = power(base, std::abs(exponent) / 2, dtype);
    const int square = combine(BinaryOp::Multiply, half, half, dtype);
    return exponent % 2 == 0 ? square : combine(BinaryOp::Multiply, square, base, dtype);
  }

  int comparison(const ExprNode& node) {
    const ValueType common = promote(typing_(node.arguments[0]), typing_(node.arguments[1]));
    const auto side = [&](const Expr& expr) {
      // `x == 0.1` must hold for a half that was made from 0.1.
      const bool rounds = is_floating(common.dtype) && typing_(expr).strength < common.strength;
      return rounds ? cast(expr, common.dtype) : value(expr, compute_type(common.dtype));
    };
    const int left = side(node.arguments[0]);
    return combine(node.binary, left, side(node.arguments[1]), DType::Bool);
  }

  int combine(BinaryOp op, int left, int right, DType dtype) {
    if (op == BinaryOp::Multiply && is_one(left)) return right;
    if ((op == BinaryOp::Multiply || op == BinaryOp::Divide) && is_one(right)) return left;
    if (is_commutative(op) && left > right) std::swap(left, right);
    const Instruction step{.kind = Kind::Binary, .binary = op, .arguments = {left, right, -1}};
    return is_comparison(op) ? add(step, dtype) : arithmetic(step, dtype);
  }

  /// Narrow integers wrap after every step, as their tensors would. Half precision is not rounded.
  int arithmetic(const Instruction& step, DType dtype) {
    return is_floating(dtype) ? add(step, dtype) : convert(add(step, compute_type(dtype)), dtype);
  }

  int convert(int index, DType dtype) {
    const Instruction source = builder_[index];
    if (source.kind == Kind::Constant) return constant(source.constant, dtype);
    const bool is_stored =
        source.kind == Kind::Input && operands_[source.slot].kind != OperandType::Kind::Accumulator;
    const bool is_rounded = is_stored || source.kind == Kind::Cast || source.dtype == DType::Bool;
    if (source.type == dtype || (source.dtype == dtype && is_rounded)) return index;
    return add({.kind = Kind::Cast, .arguments = {index, -1, -1}}, dtype);
  }

  /// Drops a last cast that storing as `dtype` repeats.
  int leave_to_the_store(int index, DType dtype) const {
    const Instruction& last = builder_[index];
    const bool repeats = last.kind == Kind::Cast && last.dtype == dtype && is_narrow(dtype) &&
                         builder_[last.arguments[0]].type == last.type;
    return repeats ? last.arguments[0] : index;
  }

  bool is_one(int index) const {
    return builder_[index].kind == Kind::Constant && builder_[index].constant.to_double() == 1;
  }

  int add(Instruction step, DType dtype) {
    step.dtype = dtype;
    step.type = compute_type(dtype);
    return builder_.add(step);
  }

  Typing typing_;
  std::span<const OperandType> operands_;
  ProgramBuilder builder_;
  std::map<std::pair<const ExprNode*, DType>, int> emitted_;
};

}  // namespace

Program compile(std::span<const Result> results, std::span<const OperandType> operands) {
  return Compiler(operands).compile(results);
}

const Program& Formula::for_operands(std::span<const OperandType> operands) const {
  const Compiled* found = compiled_.find(
      [&](const Compiled& entry) { return std::ranges::equal(entry.operands, operands); });
  if (found != nullptr) return found->program;
  return compiled_.add({{operands.begin(), operands.end()}, compile(results_, operands)}).program;
}

}  // namespace tenfuse
