#include <algorithm>
#include <bit>
#include <string>

#include "core/bounded_cache.hpp"
#include "core/fail.hpp"
#include "core/fork_safe_mutex.hpp"
#include "expr/outputs.hpp"
#include "expr/program_data.hpp"

namespace tenfuse {
namespace {

using detail::ProgramData;
using Kind = Instruction::Kind;

template <class... Fields>
int64_t pack_bytes(Fields... fields) {
  int64_t word = 0;
  ((word = word << 8 | static_cast<uint8_t>(fields)), ...);
  return word;
}

/// Constants count by their bits, so that NaN equals itself and -0 does not equal 0.
std::array<int64_t, 6> key_of(const Instruction& step) {
  const int64_t constant = is_floating(step.type)
                               ? std::bit_cast<int64_t>(step.constant.to_double())
                               : step.constant.to_int64();
  return {pack_bytes(step.kind, step.type, step.dtype, step.unary, step.binary),
          step.slot,
          step.arguments[0],
          step.arguments[1],
          step.arguments[2],
          constant};
}

std::string key_of(const ProgramText& text) {
  std::vector<int64_t> key = {text.operand_count, std::ssize(text.instructions)};
  for (const Instruction& step : text.instructions) {
    for (const int64_t word : key_of(step)) key.push_back(word);
  }
  for (const ProgramArgument& input : text.inputs) {
    key.push_back(int64_t{input.operand} << 8 | pack_bytes(input.source));
  }
  for (const ProgramArgument& scalar : text.scalars) key.push_back(scalar.operand);
  for (const ProgramOutput& output : text.outputs) {
    key.push_back(int64_t{output.instruction} << 24 |
                  pack_bytes(output.dtype, output.axis, output.op));
  }
  return {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t)};
}

/// A function that is traced anew on each call finds its program here, and with it its kernels.
Program intern(ProgramText text) {
  constexpr size_t kNewProgramsOutlived = 512;
  struct Table {
    ForkSafeMutex mutex;
    BoundedCache<ProgramData> programs{kNewProgramsOutlived};
    int64_t next_id = 0;
  };
  static auto* const table = new Table;
  std::string key = key_of(text);
  const std::lock_guard lock(table->mutex);
  if (auto found = table->programs.find(key)) return Program(std::move(found));
  return Program(table->programs.add(
      std::move(key), std::make_shared<const ProgramData>(std::move(text), table->next_id++)));
}

/// Lists an instruction's operand among the program's arguments, and points the slot there.
void assign_slot(Instruction& step, std::span<const OperandType> operands, ProgramText& text) {
  if (step.kind != Kind::Input && step.kind != Kind::Scalar) return;
  ProgramArgument argument{step.slot, step.dtype};
  const OperandType::Kind kind = operands[step.slot].kind;
  if (kind == OperandType::Kind::Position) argument.source = InputSource::Position;
  if (kind == OperandType::Kind::Accumulator)
    argument = {step.slot, step.type, InputSource::Accumulator};
  std::vector<ProgramArgument>& list = step.kind == Kind::Scalar ? text.scalars : text.inputs;
  step.slot = static_cast<int>(list.size());
  list.push_back(argument);
}

}  // namespace

std::span<const Instruction> Program::instructions() const { return data_->instructions; }
std::span<const ProgramArgument> Program::inputs() const { return data_->inputs; }
std::span<const ProgramArgument> Program::scalars() const { return data_->scalars; }
std::span<const ProgramOutput> Program::outputs() const { return data_->outputs; }
int64_t Program::id() const { return data_->id; }

int ProgramBuilder::add(const Instruction& instruction) {
  const auto key = key_of(instruction);
  const auto found = std::ranges::find_if(instructions_, [&](const Instruction& other) {
    return other.arguments == instruction.arguments && key_of(other) == key;
  });
  const auto index = static_cast<int>(found - instructions_.begin());
  if (found == instructions_.end()) instructions_.push_back(instruction);
  return index;
}

Program ProgramBuilder::finish(std::vector<ProgramOutput> outputs,
                               std::span<const OperandType> operands) const {
  std::vector<bool> needed(instructions_.size());
  for (const ProgramOutput& output : outputs) needed[output.instruction] = true;
  for (size_t i = instructions_.size(); i-- > 0;) {
    for (const int argument : instructions_[i].arguments) {
      if (needed[i] && argument >= 0) needed[argument] = true;
    }
  }
  ProgramText text{.outputs = std::move(outputs),
                   .operand_count = static_cast<int>(operands.size())};
  std::vector<int> moved_to(instructions_.size());
  for (size_t i = 0; i < instructions_.size(); ++i) {
    if (!needed[i]) continue;
    moved_to[i] = static_cast<int>(text.instructions.size());
    Instruction& step = text.instructions.emplace_back(instructions_[i]);
    for (int& argument : step.arguments) {
      if (argument >= 0) argument = moved_to[argument];
    }
    assign_slot(step, operands, text);
  }
  for (ProgramOutput& output : text.outputs) output.instruction = moved_to[output.instruction];
  return intern(std::move(text));
}

Program with_output(const Program& program, ProgramOutput output) {
  ProgramText text = static_cast<const ProgramText&>(program.data());
  text.outputs.push_back(output);
  return intern(std::move(text));
}

Program with_outputs(const Program& program, std::vector<ProgramOutput> outputs) {
  ProgramText text = static_cast<const ProgramText&>(program.data());
  text.outputs = std::move(outputs);
  return intern(std::move(text));
}

int operand_of(const Program& program, const Instruction& instruction) {
  if (instruction.kind == Kind::Scalar) return program.scalars()[instruction.slot].operand;
  return instruction.kind == Kind::Input ? program.inputs()[instruction.slot].operand : -1;
}

const Instruction* accumulator_of(const Program& program) {
  for (const Instruction& step : program.instructions()) {
    if (reads_accumulator(program, step)) return &step;
  }
  return nullptr;
}

bool fits_a_kernel(const Program& program) {
  return program.inputs().size() <= kMaxInputs && program.outputs().size() <= kMaxOutputs &&
         program.scalars().size() <= kMaxScalars;
}

bool has_reduction(const Program& program) {
  return std::ranges::any_of(program.outputs(), &ProgramOutput::is_reduced);
}

bool has_reduction(const Program& program, ReduceAxis axis) {
  return std::ranges::count(program.outputs(), axis, &ProgramOutput::axis) > 0;
}

}  // namespace tenfuse
