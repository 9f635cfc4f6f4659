#pragma once

#include <vector>

#include "tenfuse/program.hpp"

namespace tenfuse {

struct detail::ProgramData {
  std::vector<Instruction> instructions{};
  std::vector<ProgramArgument> inputs{};
  std::vector<ProgramArgument> scalars{};
  std::vector<ProgramOutput> outputs{};
  /// The caller's operands, unread ones included. An accumulator is operand 0.
  int operand_count = 0;
  uint32_t id = 0;
};

/// Collects instructions, sharing equal ones. Until `finish`, the slot of an Input, a Position or a
/// Scalar is the caller's operand.
class ProgramBuilder {
 public:
  /// The instruction's index.
  int add(const Instruction& instruction);
  const Instruction& operator[](int index) const { return instructions_[index]; }

  /// The one Program with these outputs, less the instructions that they do not need.
  Program finish(std::vector<ProgramOutput> outputs, int operand_count) const;

 private:
  std::vector<Instruction> instructions_;
};

/// `program` with one more output.
Program with_output(Program program, ProgramOutput output);

/// The operand that an Input, Position, Scalar or Accumulator instruction reads; -1 for any other.
int operand_of(Program program, const Instruction& instruction);

/// Whether a backend can be asked to run it: see `kMaxInputs`.
bool fits_a_kernel(Program program);

}  // namespace tenfuse
