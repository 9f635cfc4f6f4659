#pragma once

#include <array>
#include <cstdint>
#include <iosfwd>
#include <memory>
#include <span>
#include <utility>

#include "tenfuse/dtype.hpp"
#include "tenfuse/scalar.hpp"
#include "tenfuse/scalar_op.hpp"

namespace tenfuse {

namespace detail {
struct ProgramData;
}

/// The most inputs of one kernel, its accumulator among them, and the most outputs and numbers.
inline constexpr int kMaxInputs = 16;
inline constexpr int kMaxOutputs = 12;
inline constexpr int kMaxScalars = 64;

/// One step of a Program. Its value has one of four types: float64, float32, int64 or int32. A
/// bool is an int32 that is 0 or 1.
struct Instruction {
  enum class Kind : uint8_t {
    /// The element of `inputs[slot]`, widened to `type`.
    Input,
    /// `scalars[slot]`, converted to `type`.
    Scalar,
    /// `constant`, which `type` holds exactly.
    Constant,
    /// `unary(arguments[0])`; the argument is of `type`.
    Unary,
    /// `binary(arguments[0], arguments[1])`. The arguments share a type, which is `type` except in
    /// a comparison.
    Binary,
    /// `arguments[0] != 0 ? arguments[1] : arguments[2]`; the condition is an int32.
    Select,
    /// `arguments[0]`, of any type, converted to `dtype` as `Scalar::store` does, and widened.
    Cast,
    /// A float in [0, 1) from the int64 key `arguments[0]` and counter `arguments[1]`: the top 24
    /// (float32) or 53 (float64) bits of `random_bits(key, counter)`. An int64 is all 64.
    Random,
  };

  Kind kind = Kind::Constant;
  DType type = DType::Float32;
  /// The dtype that a tensor of this value would have: `type` is its `compute_type`. Only Cast and
  /// BinaryOp::NextAfter, whose arguments are rounded to it, depend on it.
  DType dtype = DType::Float32;
  UnaryOp unary = UnaryOp::Negative;
  BinaryOp binary = BinaryOp::Add;
  int slot = 0;
  /// Earlier instructions; -1 where there is none.
  std::array<int, 3> arguments = {-1, -1, -1};
  Scalar constant{};
};

/// The axis that an output is reduced along, in an iteration space [rows, columns].
enum class ReduceAxis : uint8_t {
  None,
  Rows,     ///< One value per column, as for a bias gradient.
  Columns,  ///< One value per row.
};

struct ProgramOutput {
  int instruction = 0;
  /// The instruction's type is this dtype's `compute_type`. The value is narrowed once, on the
  /// store, after any reduction.
  DType dtype = DType::Float32;
  /// A backend throws NotImplemented for a pair of these that it lacks.
  ReduceAxis axis = ReduceAxis::None;
  ReduceOp op = ReduceOp::Sum;

  bool is_reduced() const { return axis != ReduceAxis::None; }
};

/// Where a kernel gets the elements of an input. The program's own code is the same for each.
enum class InputSource : uint8_t {
  Memory,
  /// The int64 offset that the element would have: the sum of coordinate times stride. The view has
  /// strides, but no memory.
  Position,
  /// The kernel's own result, such as a GEMM's, from its registers and never rounded. The view has
  /// no storage, and strides of 0.
  Accumulator,
};

/// An input of a program, or a number that it takes.
struct ProgramArgument {
  /// Which of the caller's operands it is. Of no concern to a backend.
  int operand = 0;
  /// The dtype in which an input arrives, or the type that a number is converted to.
  DType dtype = DType::Float32;
  InputSource source = InputSource::Memory;
};

/// Expressions made ready for a backend: typed, simplified, free of repeats and in order of
/// evaluation. Each input and scalar is read by exactly one instruction. Equal programs are one
/// shared object, which is freed some time after its last use.
class TENFUSE_API Program {
 public:
  explicit Program(std::shared_ptr<const detail::ProgramData> data) : data_(std::move(data)) {}

  std::span<const Instruction> instructions() const;
  std::span<const ProgramArgument> inputs() const;
  std::span<const ProgramArgument> scalars() const;
  std::span<const ProgramOutput> outputs() const;
  /// A key for kernel caches: no other program of this process ever has it. One that is freed and
  /// then made again gets a new one.
  int64_t id() const;

  bool operator==(const Program&) const = default;

  /// For the library's own layers.
  const detail::ProgramData& data() const { return *data_; }

 private:
  std::shared_ptr<const detail::ProgramData> data_;
};

/// Threefry-2x32 with 20 rounds. The low halves of `key` and `counter` are their first words, and
/// the first output word is the result's high half.
TENFUSE_API uint64_t random_bits(uint64_t key, uint64_t counter);

/// Prints the program as formulas, one a line.
TENFUSE_API std::ostream& operator<<(std::ostream& stream, const Program& program);

}  // namespace tenfuse
