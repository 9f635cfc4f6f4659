#include "expr/print.hpp"

#include <vector>

#include "core/fail.hpp"
#include "expr/op_table.hpp"
#include "expr/program_data.hpp"

namespace tenfuse {
namespace {

using Kind = Instruction::Kind;

struct Term {
  std::string text;
  bool is_infix = false;

  std::string enclosed() const { return is_infix ? concat('(', text, ')') : text; }
};

Term format_step(const Program& program, const Instruction& step, const std::vector<Term>& terms) {
  const auto term = [&](size_t i) -> const Term& { return terms[step.arguments[i]]; };
  if (step.kind == Kind::Constant) return {concat(step.constant)};
  if (detaches(program, step)) return {concat("detach(", term(0).text, ')')};
  if (step.kind == Kind::Cast) return {concat(step.dtype, '(', term(0).text, ')')};
  if (step.kind == Kind::Random) return {concat("random(", term(0).text, ", ", term(1).text, ')')};
  if (step.kind == Kind::Select) {
    return {concat("where(", term(0).text, ", ", term(1).text, ", ", term(2).text, ')')};
  }
  if (step.kind == Kind::Unary) {
    if (step.unary == UnaryOp::Negative) return {concat('-', term(0).enclosed())};
    return {concat(name(step.unary), '(', term(0).text, ')')};
  }
  if (const char* symbol = row_of(step.binary).symbol) {
    return {concat(term(0).enclosed(), ' ', symbol, ' ', term(1).enclosed()), true};
  }
  return {concat(name(step.binary), '(', term(0).text, ", ", term(1).text, ')')};
}

}  // namespace

std::string format_program(const Program& program, const Namer& operand_name,
                           const Namer& output_name, const std::string& indent) {
  std::vector<int> uses(program.instructions().size());
  for (const ProgramOutput& output : program.outputs()) ++uses[output.instruction];
  for (const Instruction& step : program.instructions()) {
    for (const int argument : step.arguments) {
      if (argument >= 0) ++uses[argument];
    }
  }
  std::string lines;
  std::vector<Term> terms;
  int shared = 0;
  for (const Instruction& step : program.instructions()) {
    const int operand = operand_of(program, step);
    Term term = operand >= 0 ? Term{operand_name(operand)} : format_step(program, step, terms);
    if (uses[terms.size()] > 1 && step.arguments[0] >= 0) {
      const std::string label = concat('t', shared++);
      lines += concat(indent, label, " = ", term.text, '\n');
      term = {label};
    }
    terms.push_back(std::move(term));
  }
  for (int i = 0; i < std::ssize(program.outputs()); ++i) {
    const ProgramOutput& output = program.outputs()[i];
    std::string value = terms[output.instruction].text;
    if (output.is_reduced()) {
      value = concat(name(output.op), '(', value,
                     ", axis=", output.axis == ReduceAxis::Rows ? 0 : 1, ')');
    }
    lines += concat(indent, output_name(i), " = ", value, '\n');
  }
  return lines;
}

std::ostream& operator<<(std::ostream& stream, const Program& program) {
  return stream << format_program(
             program, [](int index) { return concat('x', index); },
             [](int index) { return concat('y', index); });
}

}  // namespace tenfuse
