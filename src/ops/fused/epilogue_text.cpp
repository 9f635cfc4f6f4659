// An Epilogue as text: its formulas, and the source that a backend makes of them.

#include <ostream>

#include "core/fail.hpp"
#include "expr/derive.hpp"
#include "expr/print.hpp"
#include "ops/fused/epilogue_state.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse {
namespace {

/// An accumulator and tensors, all of float32.
std::vector<OperandType> float32_operands(int arity) {
  std::vector<OperandType> types(arity);
  types[0].kind = OperandType::Kind::Accumulator;
  return types;
}

std::string argument_name(int index) { return index == 0 ? "acc" : concat('x', index); }

std::string format_backward(const SavedForBackward& plan, int arity, const Namer& output_name) {
  const auto outputs = static_cast<int>(plan.forward.outputs().size());
  const auto operand_name = [&](int index) {
    if (index < arity) return argument_name(index);
    return index < arity + outputs ? output_name(index - arity)
                                   : "d_" + output_name(index - arity - outputs);
  };
  Mask given = 0;
  for (int i = 0; i < outputs; ++i) given |= output_name(i) == "saved" ? 0 : bit(i);
  std::vector<WantedGradient> wanted(arity);
  for (int i = 0; i < arity; ++i) wanted[i].operand = i;
  const Derivative& derivative = derive(plan, given, wanted);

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
  const SavedForBackward plan = plan_saved(program, bit(arity) - 1);
  const auto output_name = [count](int index) -> std::string {
    if (index == count) return "saved";
    return count == 1 ? "y" : concat('y', index);
  };
  std::string text = "Epilogue(";
  for (int i = 0; i < arity; ++i) text += (i > 0 ? ", " : "") + argument_name(i);
  text += ")\nforward:\n" + format_program(plan.forward, argument_name, output_name, "  ") +
          "backward:\n" + format_backward(plan, arity, output_name);
  text.pop_back();
  return text;
}

std::ostream& operator<<(std::ostream& stream, const Epilogue& epilogue) {
  return stream << to_string(epilogue);
}

}  // namespace tenfuse
