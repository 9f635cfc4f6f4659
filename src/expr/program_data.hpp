#pragma once

#include <memory>
#include <tuple>
#include <vector>

#include "core/append_only_list.hpp"
#include "expr/typing.hpp"
#include "tenfuse/program.hpp"

namespace tenfuse {

/// All that tells one program from another.
struct ProgramText {
  std::vector<Instruction> instructions{};
  std::vector<ProgramArgument> inputs{};
  std::vector<ProgramArgument> scalars{};
  std::vector<ProgramOutput> outputs{};
  /// The caller's operands, unread ones included.
  int operand_count = 0;
};

struct detail::ProgramData : ProgramText {
  /// What `remembered` holds, with an address that stands for the type of `entry`.
  struct Memo {
    const void* type;
    std::shared_ptr<const void> entry;
  };

  ProgramData(ProgramText text, int64_t id) : ProgramText(std::move(text)), id(id) {}

  int64_t id;
  mutable AppendOnlyList<Memo> memos;
};

/// `Make(program, key...)`, computed once and freed with the program, which it therefore must not
/// hold. It takes no lock.
template <auto Make, class... Key>
const auto& remembered(const Program& program, const Key&... key) {
  using Entry = std::pair<std::tuple<Key...>, decltype(Make(program, key...))>;
  using Memo = detail::ProgramData::Memo;
  static char type = 0;
  const auto entry_of = [](const Memo& memo) {
    return static_cast<const Entry*>(memo.entry.get());
  };
  AppendOnlyList<Memo>& memos = program.data().memos;
  const Memo* found = memos.find([&](const Memo& memo) {
    return memo.type == &type && entry_of(memo)->first == std::tie(key...);
  });
  if (found == nullptr) {
    found = &memos.add(
        {&type, std::make_shared<const Entry>(std::tuple<Key...>(key...), Make(program, key...))});
  }
  return entry_of(*found)->second;
}

/// Collects instructions, sharing equal ones. Until `finish`, the slot of an Input or a Scalar is
/// the caller's operand.
class ProgramBuilder {
 public:
  /// The instruction's index.
  int add(const Instruction& instruction);
  const Instruction& operator[](int index) const { return instructions_[index]; }

  /// The one Program with these outputs, less the instructions that they do not need.
  Program finish(std::vector<ProgramOutput> outputs, std::span<const OperandType> operands) const;

 private:
  std::vector<Instruction> instructions_;
};

/// `program` with one more output.
Program with_output(const Program& program, ProgramOutput output);

/// The operand that an Input or a Scalar instruction reads; -1 for any other.
int operand_of(const Program& program, const Instruction& instruction);

inline bool reads_accumulator(const Program& program, const Instruction& instruction) {
  return instruction.kind == Instruction::Kind::Input &&
         program.inputs()[instruction.slot].source == InputSource::Accumulator;
}

/// A cast to the type that its argument has stands for `Expr::detach`. Nothing else compiles to
/// one.
inline bool detaches(const Program& program, const Instruction& instruction) {
  return instruction.kind == Instruction::Kind::Cast &&
         program.instructions()[instruction.arguments[0]].type == instruction.dtype;
}

/// The instruction that reads the accumulator; null if none does.
const Instruction* accumulator_of(const Program& program);

/// Whether a backend can be asked to run it: see `kMaxInputs`.
bool fits_a_kernel(const Program& program);

/// Whether any output is reduced.
bool has_reduction(const Program& program);
bool has_reduction(const Program& program, ReduceAxis axis);

}  // namespace tenfuse
