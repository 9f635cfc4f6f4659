#include "tenfuse/ops/fused.hpp"

#include "expr/print.hpp"
#include "ops/epilogue_state.hpp"
#include "ops/pointwise.hpp"
#include "ops/product.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse {
namespace {

Results as_results(const std::vector<Expr>& values) {
  Results results;
  for (const Expr& value : values) results.push_back({value});
  return results;
}

void check_limits(int arity, const std::vector<Expr>& results) {
  constexpr const char* kOp = "Epilogue";
  if (arity < 1 || arity > kMaxFusedOperands + 1) {
    fail<InvalidArgument>(kOp, "the function takes ", arity,
                          " arguments; it needs at least one, and at most ", kMaxFusedOperands,
                          " operands beside the accumulator");
  }
  if (results.empty() || results.size() > kMaxFusedResults) {
    fail<InvalidArgument>(kOp, "the function returns ", results.size(),
                          " results; it must return 1 to ", kMaxFusedResults);
  }
  int operations = 0;
  int constants = 0;
  for_each_node(results, [&](const ExprNode& node) {
    operations += node.arguments.empty() ? 0 : 1;
    constants += node.kind == ExprNode::Kind::Constant ? 1 : 0;
    if (node.kind == ExprNode::Kind::Operand && node.operand >= arity) {
      fail<InvalidArgument>(kOp, "the function reads operand ", node.operand, " of ", arity,
                            "; use only its own arguments");
    }
  });
  if (operations > kMaxExprNodes || constants > kMaxScalars) {
    fail<InvalidArgument>(kOp, "the function has ", operations, " operations and ", constants,
                          " numbers; the limits are ", kMaxExprNodes, " and ", kMaxScalars,
                          ", so split it over several calls");
  }
}

/// An accumulator and tensors, all of float32.
std::vector<OperandType> float32_operands(int arity) {
  std::vector<OperandType> types(arity);
  types[0].kind = OperandType::Kind::Accumulator;
  return types;
}

std::string argument_name(int index) { return index == 0 ? "acc" : concat('x', index); }

std::string format_backward(const Keeping& keeping, int arity, const Namer& output_name) {
  const auto outputs = static_cast<int>(keeping.forward.outputs().size());
  const auto operand_name = [&](int index) {
    if (index < arity) return argument_name(index);
    return index < arity + outputs ? output_name(index - arity)
                                   : "d_" + output_name(index - arity - outputs);
  };
  Mask given = 0;
  for (int i = 0; i < outputs; ++i) given |= output_name(i) == "saved" ? 0 : bit(i);
  std::vector<WantedGradient> wanted(arity);
  for (int i = 0; i < arity; ++i) wanted[i].operand = i;
  const Derivative& derivative = derive(keeping.forward, keeping.outputs, given, wanted);

  // An output that several gradients share prints as a chain of names.
  std::vector<std::string> names(arity);
  std::string rest;
  for (int i = 0; i < arity; ++i) {
    using Kind = Derivative::Source::Kind;
    const auto [kind, index] = derivative.sources[i];
    const std::string label = "d_" + argument_name(i);
    if (kind == Kind::Output) {
      names[index] += (names[index].empty() ? "" : " = ") + label;
    } else {
      rest +=
          concat("  ", label, " = ", kind == Kind::Given ? "d_" + output_name(index) : "0", '\n');
    }
  }
  if (!derivative.program) return rest;
  return format_program(
             *derivative.program, operand_name, [&](int i) { return names[i]; }, "  ") +
         rest;
}

}  // namespace

detail::EpilogueState::EpilogueState(int arity, const std::vector<Expr>& results)
    : arity(arity),
      traced(results),
      formula(as_results(hoist_constants(results, arity, numbers))) {}

std::vector<Operand> detail::EpilogueState::complete(const char* op, std::span<const Operand> given,
                                                     bool after_product) const {
  const int expected = after_product ? arity - 1 : arity;
  if (std::ssize(given) != expected) {
    fail<InvalidArgument>(op, "the function takes ", after_product ? "the accumulator and " : "",
                          expected, " operands, but ", given.size(), " were given");
  }
  if (expected > kMaxFusedOperands) {
    fail<InvalidArgument>(op, expected, " operands were given; the limit is ", kMaxFusedOperands);
  }
  check_defined(op, given);
  std::vector<Operand> all(given.begin(), given.end());
  all.insert(all.end(), numbers.begin(), numbers.end());
  return all;
}

Epilogue::Epilogue(int arity, const std::vector<Expr>& results) {
  check_limits(arity, results);
  state_ = std::make_shared<const detail::EpilogueState>(arity, results);
}

int Epilogue::arity() const { return state_->arity; }
int Epilogue::result_count() const { return static_cast<int>(state_->traced.size()); }

std::vector<Tensor> Epilogue::matmul(const Tensor& a, const Tensor& b,
                                     std::span<const Operand> operands) const {
  return apply_gemm("fused_matmul", a, b, state_->formula,
                    state_->complete("fused_matmul", operands, true));
}

std::vector<Tensor> Epilogue::map(std::span<const Operand> operands) const {
  return apply_map("fused_map", state_->formula, state_->complete("fused_map", operands, false));
}

std::string Epilogue::source(Device device) const {
  std::vector<OperandType> types = float32_operands(arity());
  for (const Scalar& number : state_->numbers)
    types.push_back({OperandType::Kind::Number, number.dtype()});
  return backend_for(device).source(state_->formula.for_operands(types));
}

std::string to_string(const Epilogue& epilogue) {
  const int arity = epilogue.arity();
  const int count = epilogue.result_count();
  const Program program = compile(as_results(epilogue.state().traced), float32_operands(arity));
  const Keeping& keeping = plan_keeping(program, bit(arity) - 1);
  const auto output_name = [count](int index) -> std::string {
    if (index == count) return "saved";
    return count == 1 ? "y" : concat('y', index);
  };
  std::string text = "Epilogue(";
  for (int i = 0; i < arity; ++i) text += (i > 0 ? ", " : "") + argument_name(i);
  text += ")\nforward:\n" + format_program(keeping.forward, argument_name, output_name, "  ") +
          "backward:\n" + format_backward(keeping, arity, output_name);
  text.pop_back();
  return text;
}

std::ostream& operator<<(std::ostream& stream, const Epilogue& epilogue) {
  return stream << to_string(epilogue);
}

Tensor detail::only_result(const char* op, std::vector<Tensor> results) {
  if (results.size() != 1) {
    fail<InvalidArgument>(op, "the Epilogue has ", results.size(),
                          " results; call its matmul or map");
  }
  return std::move(results[0]);
}

}  // namespace tenfuse
