#include "expr/derive.hpp"

#include <algorithm>
#include <limits>
#include <map>

#include "core/fail.hpp"
#include "expr/op_table.hpp"
#include "expr/program_data.hpp"
#include "expr/slopes.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse {
namespace {

using Kind = Instruction::Kind;
/// One flag per instruction.
using Flags = std::vector<bool>;
using Gradients = std::map<int, Expr>;

int count_of(const Program& program) { return static_cast<int>(program.instructions().size()); }

/// The instructions through which a gradient reaches one of the `wanted` operands.
Flags carries_gradient(const Program& program, Mask wanted) {
  Flags carries;
  for (const Instruction& step : program.instructions()) {
    const int operand = operand_of(program, step);
    const bool reaches =
        operand >= 0
            ? contains(wanted, operand)
            : std::ranges::any_of(step.arguments, [&](int i) { return i >= 0 && carries[i]; });
    carries.push_back(reaches && is_floating(step.type) && !detaches(program, step));
  }
  return carries;
}

/// The gradient of each argument of instruction `index`, given its own.
std::vector<Expr> argument_gradients(const Instruction& step, int index, const Expr& g,
                                     const std::vector<Expr>& values) {
  const auto argument = [&](size_t i) { return values[step.arguments[i]]; };
  if (step.kind == Kind::Unary) return {row_of(step.unary).gradient(g, argument(0), values[index])};
  if (step.kind == Kind::Select) return {0, where(argument(0), g, 0), where(argument(0), 0, g)};
  if (step.kind == Kind::Cast) return {g};
  const auto [a, b] = row_of(step.binary).gradient(g, argument(0), argument(1), values[index]);
  return {a, b};
}

/// The gradient of an output's `term`. That of an extreme arrives already shared among its ties.
Expr term_gradient(const ProgramOutput& output, const Expr& term, const Expr& result,
                   const Expr& g) {
  if (output.op != ReduceOp::LogSumExp) return g;
  // A line that is all masked has no gradient.
  return g * exp(term - where(result == -std::numeric_limits<double>::infinity(), 0, result));
}

/// The reverse sweep: each wanted operand's gradient, in terms of `values`, which stand for the
/// instructions, and of the given outputs' gradients, which are operands from `first_gradient` on.
/// The outputs themselves are the operands before those.
Gradients sweep(const Program& program, const std::vector<Expr>& values, int first_gradient,
                Mask given, Mask wanted) {
  const std::span<const Instruction> steps = program.instructions();
  const Flags carries = carries_gradient(program, wanted);
  std::vector<std::optional<Expr>> adjoints(steps.size());
  const auto add_to = [&](int index, const Expr& g) {
    if (!carries[index]) return;
    const Expr term = g.astype(steps[index].type);
    adjoints[index] = adjoints[index] ? *adjoints[index] + term : term;
  };
  for (int i = 0; i < std::ssize(program.outputs()); ++i) {
    if (!contains(given, i)) continue;
    const ProgramOutput& output = program.outputs()[i];
    const auto result = static_cast<int>(first_gradient - std::ssize(program.outputs()) + i);
    add_to(output.instruction,
           term_gradient(output, values[output.instruction], Expr::operand(result),
                         Expr::operand(first_gradient + i)));
  }
  Gradients gradients;
  for (int i = count_of(program) - 1; i >= 0; --i) {
    if (!adjoints[i]) continue;
    if (const int operand = operand_of(program, steps[i]); operand >= 0) {
      gradients.emplace(operand, *adjoints[i]);
      continue;
    }
    const std::vector<Expr> terms = argument_gradients(steps[i], i, *adjoints[i], values);
    for (size_t k = 0; k < terms.size(); ++k) add_to(steps[i].arguments[k], terms[k]);
  }
  return gradients;
}

/// The instructions whose values the gradient rules read.
Flags read_by_rules(const Program& program, Mask given, Mask wanted) {
  const int count = count_of(program);
  std::vector<Expr> placeholders;
  placeholders.reserve(count);
  for (int i = 0; i < count; ++i) placeholders.push_back(Expr::operand(i));
  std::vector<Expr> roots;
  const auto first_gradient = static_cast<int>(count + program.outputs().size());
  for (const auto& [operand, gradient] :
       sweep(program, placeholders, first_gradient, given, wanted)) {
    roots.push_back(gradient);
  }
  Flags read(count);
  for_each_node(roots, [&](const ExprNode& node) {
    if (node.kind == ExprNode::Kind::Operand && node.operand < count) read[node.operand] = true;
  });
  return read;
}

/// What it takes to compute the values `needed` again, where those in `stored` are at hand.
Flags with_ancestors(const Program& program, Flags needed, const Flags& stored) {
  for (int i = count_of(program) - 1; i >= 0; --i) {
    for (const int argument : program.instructions()[i].arguments) {
      if (needed[i] && !stored[i] && argument >= 0) needed[argument] = true;
    }
  }
  return needed;
}

bool needs_accumulator(const Program& program, const Flags& read, const Flags& stored) {
  const Instruction* accumulator = accumulator_of(program);
  if (accumulator == nullptr) return false;
  const auto index = accumulator - program.instructions().data();
  return with_ancestors(program, read, stored)[index] && !stored[index];
}

DType dtype_to_save(const Instruction& step, std::optional<DType> saved_dtype) {
  return saved_dtype && compute_type(*saved_dtype) == step.type ? *saved_dtype : step.dtype;
}

/// Whether an output is its instruction's value, rounded no further than it would be if saved.
bool holds_its_value(const Program& program, const ProgramOutput& output,
                     std::optional<DType> saved_dtype) {
  const Instruction& step = program.instructions()[output.instruction];
  const bool is_at_hand = step.kind == Kind::Input && !reads_accumulator(program, step);
  return !output.is_reduced() && !is_at_hand && step.kind != Kind::Constant &&
         promote_types(output.dtype, dtype_to_save(step, saved_dtype)) == output.dtype;
}

/// How many instructions, from the first on, are fit to be saved. After an exponential, a value
/// that the forward pass holds in float32 soon leaves the range of float16, as in `log(1 +
/// exp(acc))`.
int savable_count(const Program& program) {
  const std::span<const Instruction> steps = program.instructions();
  const auto accumulator = steps.begin() + (accumulator_of(program) - steps.data());
  const auto end = std::find_if(accumulator, steps.end(), [](const Instruction& step) {
    constexpr double kLargestFloat16 = 65504;
    const bool is_exponential =
        (step.kind == Kind::Unary && eval(step.unary, 32) > kLargestFloat16) ||
        (step.kind == Kind::Binary && step.binary == BinaryOp::Pow);
    return is_exponential && step.dtype == DType::Float16;
  });
  return static_cast<int>(end - steps.begin());
}

/// A SavedForBackward that does not hold the program it was made for.
struct Plan {
  std::optional<Program> extended;
  Mask differentiable = 0;
  Mask operands = 0;
  Mask outputs = 0;
};

Plan make_plan(const Program& program, Mask wanted, std::optional<DType> saved_dtype) {
  Plan plan;
  const Flags carries = carries_gradient(program, wanted);
  Mask readable = 0;
  Flags stored(count_of(program));
  // The gradient of an extreme or a log-sum-exp would magnify the rounding of a stored value, and a
  // call that stores no matrix must not start to.
  bool recomputes = std::ranges::all_of(program.outputs(), &ProgramOutput::is_reduced);
  bool has_extreme = false;
  for (int i = 0; i < std::ssize(program.outputs()); ++i) {
    const ProgramOutput& output = program.outputs()[i];
    if (!carries[output.instruction] || !is_floating(output.dtype)) continue;
    if (output.op == ReduceOp::Prod)
      fail<NotImplemented>(name(output.op), "an output that is reduced by it has no gradient");
    plan.differentiable |= bit(i);
    plan.outputs |= bit(i, output.op == ReduceOp::LogSumExp);
    recomputes = recomputes || output.op != ReduceOp::Sum;
    has_extreme = has_extreme || output.op == ReduceOp::Max || output.op == ReduceOp::Min;
  }
  for (int i = 0; i < std::ssize(program.outputs()) && !recomputes; ++i) {
    const ProgramOutput& output = program.outputs()[i];
    if (holds_its_value(program, output, saved_dtype) && !stored[output.instruction]) {
      readable |= bit(i);
      stored[output.instruction] = true;
    }
  }
  // An extreme's ties are found by running the program again.
  const Flags read = has_extreme ? Flags(count_of(program), true)
                                 : read_by_rules(program, plan.differentiable, wanted);

  if (!recomputes && needs_accumulator(program, read, stored)) {
    int last = savable_count(program);
    do {
      stored.assign(stored.size(), false);
      stored[--last] = true;
    } while (needs_accumulator(program, read, stored));
    readable = bit(std::ssize(program.outputs()));
    plan.extended =
        with_output(program, {last, dtype_to_save(program.instructions()[last], saved_dtype)});
    if (carries[last]) plan.differentiable |= readable;
  }

  const Flags needed = with_ancestors(program, read, stored);
  const std::span<const ProgramOutput> outputs = plan.extended.value_or(program).outputs();
  for (int i = 0; i < std::ssize(outputs); ++i) {
    if (needed[outputs[i].instruction]) plan.outputs |= readable & bit(i);
  }
  for (int i = 0; i < count_of(program); ++i) {
    const int operand = operand_of(program, program.instructions()[i]);
    if (needed[i] && !stored[i] && operand >= 0) plan.operands |= bit(operand);
  }
  return plan;
}

Expr recompute(const Program& program, const Instruction& step, const std::vector<Expr>& values) {
  const auto argument = [&](size_t i) { return values[step.arguments[i]]; };
  switch (step.kind) {
    case Kind::Input:
    case Kind::Scalar:
      return Expr::operand(operand_of(program, step));
    case Kind::Constant:
      return step.constant;
    case Kind::Unary:
      return unary(step.unary, argument(0));
    case Kind::Binary:
      return binary(step.binary, argument(0), argument(1));
    case Kind::Select:
      return where(argument(0), argument(1), argument(2));
    case Kind::Cast:
      return detaches(program, step) ? argument(0).detach() : argument(0).astype(step.dtype);
    case Kind::Random:
      break;
  }
  if (step.type == DType::Int64) return random_word(argument(0), argument(1));
  return random_uniform(argument(0), argument(1), step.type);
}

/// Each instruction's value as backward gets it: from a kept output, or computed again.
std::vector<Expr> backward_values(const Program& program, Mask kept_outputs) {
  std::vector<Expr> values;
  for (const Instruction& step : program.instructions()) {
    Expr value = recompute(program, step, values);
    for (int i = 0; i < std::ssize(program.outputs()); ++i) {
      const ProgramOutput& output = program.outputs()[i];
      if (contains(kept_outputs, i) && !output.is_reduced() &&
          output.instruction == std::ssize(values)) {
        value = Expr::operand(program.data().operand_count + i);
      }
    }
    values.push_back(value.astype(step.type));
  }
  return values;
}

std::vector<OperandType> backward_operand_types(const Program& program) {
  std::vector<OperandType> types(program.data().operand_count);
  for (const Instruction& step : program.instructions()) {
    const int operand = operand_of(program, step);
    if (operand < 0) continue;
    using Of = OperandType::Kind;
    const bool is_number = step.kind == Kind::Scalar;
    const bool is_position =
        !is_number && program.inputs()[step.slot].source == InputSource::Position;
    types[operand] = {is_number ? Of::Number : is_position ? Of::Position : Of::Tensor, step.dtype};
  }
  for (int pass = 0; pass < 2; ++pass) {
    for (const ProgramOutput& output : program.outputs()) {
      types.push_back({OperandType::Kind::Tensor, output.dtype});
    }
  }
  return types;
}

Derivative make_derivative(const Program& forward, Mask kept_outputs, Mask given,
                           const std::vector<WantedGradient>& wanted,
                           std::optional<int> accumulator) {
  using Source = Derivative::Source;
  std::vector<OperandType> types = backward_operand_types(forward);
  if (accumulator) types[*accumulator].kind = OperandType::Kind::Accumulator;
  const auto first_gradient = static_cast<int>(types.size() - forward.outputs().size());
  Mask operands = 0;
  for (const WantedGradient& each : wanted) operands |= bit(each.operand);
  const std::vector<Expr> values = backward_values(forward, kept_outputs);
  Gradients gradients = sweep(forward, values, first_gradient, given, operands);
  gradients.emplace(forward.data().operand_count, values[forward.outputs()[0].instruction]);

  Derivative derivative;
  Results results;
  // Equal gradients compile to the same Program, and share one output.
  std::vector<Program> singles;
  std::optional<Source> only_summed;
  for (const WantedGradient& each : wanted) {
    Source& source = derivative.sources.emplace_back();
    const auto found = gradients.find(each.operand);
    if (found == gradients.end()) continue;
    const Result result{found->second, each.dtype, each.axis};
    const Program single = compile({&result, 1}, types);
    const int read = operand_of(single, single.instructions().back());
    const bool is_given = read >= first_gradient && read != accumulator;
    if (is_given && each.axis == ReduceAxis::None) {
      source = {Source::Kind::Given, read - first_gradient};
      continue;
    }
    source = {Source::Kind::Output,
              static_cast<int>(std::ranges::find(singles, single) - singles.begin())};
    if (source.index == std::ssize(singles)) {
      singles.push_back(single);
      results.push_back(result);
      if (is_given && each.dtype == types[read].dtype)
        only_summed = {Source::Kind::Given, read - first_gradient};
    }
  }
  if (results.size() == 1 && only_summed && accumulator_of(forward) != nullptr) {
    // The bias of a layer with no activation needs no program: the reduction kernel serves.
    for (Source& source : derivative.sources) {
      if (source.kind == Source::Kind::Output) source = *only_summed;
    }
  } else if (!results.empty()) {
    derivative.program = compile(results, types);
  }
  return derivative;
}

}  // namespace

SavedForBackward plan_saved(const Program& program, Mask wanted, std::optional<DType> saved_dtype) {
  const Plan& plan = remembered<make_plan>(program, wanted, saved_dtype);
  return {plan.extended ? *plan.extended : program, plan.differentiable, plan.operands,
          plan.outputs};
}

std::map<int, Expr> slopes(const Program& program, Mask wanted) {
  const auto seed = static_cast<int>(program.data().operand_count + program.outputs().size());
  Gradients gradients = sweep(program, backward_values(program, 0), seed, bit(0), wanted);
  for (auto& [operand, gradient] : gradients) gradient = substitute(gradient, seed, 1.0);
  return gradients;
}

const Derivative& derive(const SavedForBackward& plan, Mask given,
                         const std::vector<WantedGradient>& wanted,
                         std::optional<int> accumulator) {
  return remembered<make_derivative>(plan.forward, plan.outputs, given, wanted, accumulator);
}

Results with_accumulator(const Program& program, const Expr& accumulator) {
  std::vector<Expr> values;
  for (const Instruction& step : program.instructions()) {
    const bool is_replaced = reads_accumulator(program, step);
    values.push_back(
        (is_replaced ? accumulator : recompute(program, step, values)).astype(step.type));
  }
  Results results;
  for (const ProgramOutput& output : program.outputs())
    results.push_back({values[output.instruction], output.dtype, output.axis, output.op});
  return results;
}

}  // namespace tenfuse
