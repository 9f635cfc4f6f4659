#include "cpu/compiled_program.hpp"

#include <algorithm>

#include "cpu/hardware.hpp"
#include "expr/op_table.hpp"
#include "expr/program_data.hpp"

namespace tenfuse::cpu {
namespace {

/// Turns instructions into steps, some of which may turn out to be unused.
class Lowering {
 public:
  explicit Lowering(const Program& program)
      : instructions_(program.instructions()),
        inputs_(program.inputs()),
        uses_(instructions_.size()) {
    for (const ProgramOutput& output : program.outputs()) ++uses_[output.instruction];
    for (const Instruction& instruction : instructions_) {
      for (const int argument : instruction.arguments) {
        if (argument >= 0) ++uses_[argument];
      }
    }
    for (const Instruction& instruction : instructions_) {
      const int stored = lower(instruction);
      stored_.push_back(stored);
      widened_.push_back(convert(stored, instruction.type));
    }
  }

  int result_of(const ProgramOutput& output) {
    if (output.is_reduced()) return widened_[output.instruction];
    // A copy keeps its bits, and a cast is not rounded a second time.
    if (steps_[stored_[output.instruction]].dtype == output.dtype)
      return stored_[output.instruction];
    return convert(widened_[output.instruction], output.dtype);
  }

  const std::vector<Step>& steps() const { return steps_; }

 private:
  int add(const Step& step) {
    steps_.push_back(step);
    return static_cast<int>(steps_.size()) - 1;
  }

  int convert(int source, DType dtype) {
    if (steps_[source].dtype == dtype) return source;
    const bool is_narrow_float = is_floating(dtype) && dtype != compute_type(dtype);
    if (is_narrow_float && steps_[source].dtype != DType::Float32) {
      source = convert(source, DType::Float32);
    }
    return add({.dtype = dtype,
                .kernel = conversion_kernel(steps_[source].dtype, dtype),
                .arguments = {source, -1, -1}});
  }

  int apply(const Instruction& instruction, ElementwiseKernel kernel) {
    Step step = {.dtype = instruction.type, .kernel = kernel};
    std::ranges::transform(instruction.arguments, step.arguments.begin(),
                           [&](int argument) { return argument < 0 ? -1 : widened_[argument]; });
    return add(step);
  }

  /// One loop for `outer` and an argument that nothing else reads, whose own step is then unused.
  std::optional<Step> fused_pair(const Instruction& outer) const {
    for (const int side : {0, 1}) {
      const int argument = outer.arguments[side];
      const Instruction& inner = instructions_[argument];
      const auto [a, b, third] = steps_[widened_[argument]].arguments;
      if (inner.kind != Instruction::Kind::Binary || inner.type != DType::Float32 ||
          uses_[argument] > 1 || third >= 0) {
        continue;
      }
      if (const auto kernel = fused_pair_kernel(inner.binary, outer.binary, side == 1))
        return Step{.kernel = kernel, .arguments = {a, b, widened_[outer.arguments[1 - side]]}};
    }
    return std::nullopt;
  }

  int lower(const Instruction& instruction) {
    const auto leaf = [&](Step::Kind kind, DType dtype) {
      return add({kind, dtype, instruction.slot, instruction.constant});
    };
    const int first = instruction.arguments[0];
    switch (instruction.kind) {
      case Instruction::Kind::Input: {
        const ProgramArgument& input = inputs_[instruction.slot];
        return leaf(input.source == InputSource::Memory     ? Step::Kind::Input
                    : input.source == InputSource::Position ? Step::Kind::Position
                                                            : Step::Kind::Accumulator,
                    input.dtype);
      }
      case Instruction::Kind::Scalar:
        return leaf(Step::Kind::Scalar, instruction.type);
      case Instruction::Kind::Constant:
        return leaf(Step::Kind::Constant, instruction.type);
      case Instruction::Kind::Unary:
        return apply(instruction, unary_kernel(instruction.unary, instruction.type));
      case Instruction::Kind::Binary:
        if (instruction.binary == BinaryOp::NextAfter) {
          return apply(instruction, next_after_kernel(instruction.dtype));
        }
        if (const std::optional<Step> pair = fused_pair(instruction)) return add(*pair);
        return apply(instruction, binary_kernel(instruction.binary, instructions_[first].type));
      case Instruction::Kind::Select:
        return apply(instruction, select_kernel(instruction.type));
      case Instruction::Kind::Random:
        return apply(instruction, random_kernel(instruction.type));
      case Instruction::Kind::Cast:
        break;
    }
    return convert(widened_[first], instruction.dtype);
  }

  std::span<const Instruction> instructions_;
  std::span<const ProgramArgument> inputs_;
  /// For each instruction, how many instructions and outputs read it.
  std::vector<int> uses_;
  std::vector<Step> steps_;
  /// For each instruction, its step before and after it is widened to its type.
  std::vector<int> stored_;
  std::vector<int> widened_;
};

/// For each step, the last one that reads it: past the end for a result, and -1 if it is unused.
std::vector<int> last_uses(const std::vector<Step>& steps, const std::vector<int>& results) {
  const int count = static_cast<int>(steps.size());
  std::vector<int> last(count, -1);
  for (const int result : results) last[result] = count;
  for (int index = count - 1; index >= 0; --index) {
    for (const int argument : steps[index].arguments) {
      if (last[index] >= 0 && argument >= 0) last[argument] = std::max(last[argument], index);
    }
  }
  return last;
}

/// Keeps the steps that are used, and gives each the first buffer that is free.
void schedule(const std::vector<Step>& steps, CompiledProgram& program) {
  const std::vector<int> last_use = last_uses(steps, program.results);
  std::vector<int> renumbered(steps.size());
  std::vector<int> busy_until;
  for (int index = 0; index < std::ssize(steps); ++index) {
    if (last_use[index] < 0) continue;
    Step step = steps[index];
    for (int& argument : step.arguments) argument = argument < 0 ? -1 : renumbered[argument];
    const auto free = std::ranges::find_if(busy_until, [&](int until) { return until < index; });
    step.buffer = static_cast<int>(free - busy_until.begin());
    if (free == busy_until.end()) busy_until.emplace_back();
    busy_until[step.buffer] = last_use[index];
    step.needs_copy = program.results.size() > 1 && last_use[index] == std::ssize(steps) &&
                      step.kind == Step::Kind::Input;
    renumbered[index] = static_cast<int>(program.steps.size());
    program.steps.push_back(step);
  }
  for (int& result : program.results) result = renumbered[result];
  program.buffers = static_cast<int>(busy_until.size()) + 1;
}

void size_buffers(CompiledProgram& program) {
  int64_t widest = 1;
  for (const Step& step : program.steps) widest = std::max(widest, itemsize(step.dtype));
  const int64_t fitting = hardware().caches.level1 / 2 / (program.buffers * widest);
  program.capacity = std::clamp<int64_t>(fitting / 256 * 256, 256, 2048);
  program.buffer_bytes = program.capacity * widest;
}

double cycles_of(const Instruction& instruction) {
  const bool is_long =
      instruction.kind == Instruction::Kind::Random ||
      (instruction.kind == Instruction::Kind::Unary &&
       row_of(instruction.unary).domain == Domain::Floats) ||
      (instruction.kind == Instruction::Kind::Binary && row_of(instruction.binary).cost.half >= 20);
  return (is_long ? 0.3 : 0.04) * static_cast<double>(itemsize(instruction.type));
}

/// Takes the program apart from its first output back to the accumulator.
LayerProgram match_layer(const Program& source) {
  const std::span<const Instruction> all = source.instructions();
  const std::span<const ProgramOutput> outputs = source.outputs();
  const DType dtype = outputs[0].dtype;
  const auto is_input = [&](int index, InputSource from, DType of) {
    if (all[index].kind != Instruction::Kind::Input) return false;
    const ProgramArgument& input = source.inputs()[all[index].slot];
    return input.source == from && input.dtype == of;
  };
  int at = outputs[0].instruction;
  const auto take_addend = [&] {
    const Instruction& sum = all[at];
    if (sum.kind != Instruction::Kind::Binary || sum.binary != BinaryOp::Add) return -1;
    for (const int side : {1, 0}) {
      if (!is_input(sum.arguments[side], InputSource::Memory, dtype)) continue;
      at = sum.arguments[1 - side];
      return all[sum.arguments[side]].slot;
    }
    return -1;
  };
  LayerProgram layer = {.residual = take_addend()};
  std::optional<UnaryOp> activation;
  if (all[at].kind == Instruction::Kind::Unary) {
    activation = all[at].unary;
    at = all[at].arguments[0];
  }
  const bool keeps_preactivation =
      outputs.size() == 2 && outputs[1].instruction == at && outputs[1].dtype == dtype;
  layer.skip = take_addend();
  layer.bias = take_addend();
  if (is_input(at, InputSource::Accumulator, DType::Float32) && !has_reduction(source) &&
      (outputs.size() == 1 || keeps_preactivation)) {
    layer.kernel = layer_kernel(activation, dtype);
  }
  return layer;
}

CompiledProgram lower_and_schedule(const Program& source) {
  CompiledProgram program;
  Lowering lowering(source);
  for (const ProgramOutput& output : source.outputs()) {
    program.results.push_back(lowering.result_of(output));
  }
  program.has_sums = has_reduction(source);
  schedule(lowering.steps(), program);
  size_buffers(program);
  program.layer = match_layer(source);
  for (int index = 0; index < std::ssize(program.results); ++index) {
    const bool is_last = program.results[index] == std::ssize(program.steps) - 1;
    if (is_last && source.outputs()[index].axis == ReduceAxis::None) program.direct_output = index;
  }
  for (const Instruction& instruction : source.instructions())
    program.cycles += cycles_of(instruction);
  return program;
}

}  // namespace

const CompiledProgram& compiled(const Program& program) {
  return remembered<lower_and_schedule>(program);
}

}  // namespace tenfuse::cpu
