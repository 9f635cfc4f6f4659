#include <algorithm>
#include <bit>
#include <map>

#include "core/fork_safe_mutex.hpp"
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

std::vector<int64_t> key_of(const ProgramData& data) {
  std::vector<int64_t> key = {data.operand_count, std::ssize(data.instructions)};
  for (const Instruction& step : data.instructions) {
    for (const int64_t word : key_of(step)) key.push_back(word);
  }
  for (const ProgramArgument& input : data.inputs) key.push_back(input.operand);
  for (const ProgramArgument& scalar : data.scalars) key.push_back(scalar.operand);
  for (const ProgramOutput& output : data.outputs) {
    key.push_back(int64_t{output.instruction} << 16 | pack_bytes(output.dtype, output.sum));
  }
  return key;
}

Program intern(ProgramData data) {
  struct Table {
    ForkSafeMutex mutex;
    std::map<std::vector<int64_t>, ProgramData> programs;
  };
  static auto* const table = new Table;
  std::vector<int64_t> key = key_of(data);
  const std::lock_guard lock(table->mutex);
  data.id = static_cast<uint32_t>(table->programs.size());
  return Program(&table->programs.try_emplace(std::move(key), std::move(data)).first->second);
}

/// Lists an instruction's operand among the program's arguments, and points the slot there.
void assign_slot(Instruction& step, ProgramData& data) {
  if (step.kind != Kind::Input && step.kind != Kind::Position && step.kind != Kind::Scalar) return;
  std::vector<ProgramArgument>& list = step.kind == Kind::Scalar ? data.scalars : data.inputs;
  list.push_back({step.slot, step.dtype, step.kind == Kind::Position});
  step.slot = static_cast<int>(list.size()) - 1;
}

}  // namespace

std::span<const Instruction> Program::instructions() const { return data_->instructions; }
std::span<const ProgramArgument> Program::inputs() const { return data_->inputs; }
std::span<const ProgramArgument> Program::scalars() const { return data_->scalars; }
std::span<const ProgramOutput> Program::outputs() const { return data_->outputs; }
uint32_t Program::id() const { return data_->id; }

int ProgramBuilder::add(const Instruction& instruction) {
  const auto key = key_of(instruction);
  const auto found = std::ranges::find_if(instructions_, [&](const Instruction& other) {
    return other.arguments == instruction.arguments && key_of(other) == key;
  });
  const auto index = static_cast<int>(found - instructions_.begin());
  if (found == instructions_.end()) instructions_.push_back(instruction);
  return index;
}

Program ProgramBuilder::finish(std::vector<ProgramOutput> outputs, int operand_count) const {
  std::vector<bool> needed(instructions_.size());
  for (const ProgramOutput& output : outputs) needed[output.instruction] = true;
  for (size_t i = instructions_.size(); i-- > 0;) {
    for (const int argument : instructions_[i].arguments) {
      if (needed[i] && argument >= 0) needed[argument] = true;
    }
  }
  ProgramData data{.outputs = std::move(outputs), .operand_count = operand_count};
  std::vector<int> moved_to(instructions_.size());
  for (size_t i = 0; i < instructions_.size(); ++i) {
    if (!needed[i]) continue;
    moved_to[i] = static_cast<int>(data.instructions.size());
    Instruction& step = data.instructions.emplace_back(instructions_[i]);
    for (int& argument : step.arguments) {
      if (argument >= 0) argument = moved_to[argument];
    }
    assign_slot(step, data);
  }
  for (ProgramOutput& output : data.outputs) output.instruction = moved_to[output.instruction];
  return intern(std::move(data));
}

Program with_output(Program program, ProgramOutput output) {
  ProgramData data = program.data();
  data.outputs.push_back(output);
  return intern(std::move(data));
}

int operand_of(Program program, const Instruction& instruction) {
  if (instruction.kind == Kind::Accumulator) return 0;
  if (instruction.kind == Kind::Scalar) return program.scalars()[instruction.slot].operand;
  const bool is_input = instruction.kind == Kind::Input || instruction.kind == Kind::Position;
  return is_input ? program.inputs()[instruction.slot].operand : -1;
}

bool fits_a_kernel(Program program) {
  return program.inputs().size() <= kMaxInputs && program.outputs().size() <= kMaxOutputs &&
         program.scalars().size() <= kMaxScalars;
}

}  // namespace tenfuse
