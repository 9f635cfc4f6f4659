#pragma once

// Derives a program's backward.

#include <cstdint>
#include <optional>
#include <vector>

#include "expr/compile.hpp"

namespace tenfuse {

/// A set of operands, or of outputs.
using Mask = unsigned __int128;
inline constexpr int kMaskBits = 128;

constexpr Mask bit(int64_t index, bool is_set = true) {
  return is_set && index < kMaskBits ? Mask{1} << index : 0;
}
constexpr bool contains(Mask mask, int64_t index) { return (mask & bit(index)) != 0; }

/// What forward must do for the gradients of a set of operands.
struct SavedForBackward {
  /// The program to run. The accumulator is gone after the kernel, so if backward needs more of it
  /// than the outputs tell, this has one more output: the last value that all such reads go
  /// through, which for a layer is the pre-activation.
  Program forward;
  /// The outputs that have a gradient.
  Mask differentiable = 0;
  /// The tensors that backward reads. If the accumulator is among them, its GEMM is run again.
  Mask operands = 0;
  Mask outputs = 0;
};

/// A value is saved in its own dtype, or else as `saved_dtype`, where that has its compute type: a
/// float32 bias need not double what a half precision layer saves.
SavedForBackward plan_saved(const Program& program, Mask wanted,
                            std::optional<DType> saved_dtype = {});

struct WantedGradient {
  /// The one past the last stands for the first result itself, computed again.
  int operand = 0;
  DType dtype = DType::Float32;
  /// The axis to sum it along.
  ReduceAxis axis = ReduceAxis::None;

  bool operator==(const WantedGradient&) const = default;
};

struct Derivative {
  /// Where a wanted gradient is found.
  struct Source {
    enum class Kind : uint8_t {
      Absent,  ///< No given output depends on the operand.
      Given,   ///< It is the gradient of output `index`, unchanged and not yet summed.
      Output,  ///< It is output `index` of `program`.
    };
    Kind kind = Kind::Absent;
    int index = 0;
  };

  /// Its operands are the forward operands, the forward outputs, and then their gradients. There is
  /// none where no gradient takes any arithmetic.
  std::optional<Program> program;
  std::vector<Source> sources;
};

/// The `wanted` gradients from those of the outputs `given`. `plan` was made for at least these
/// operands, and the result lives as long as its program. `accumulator` is the operand of the
/// derivative, if any, that its kernel supplies.
const Derivative& derive(const SavedForBackward& plan, Mask given,
                         const std::vector<WantedGradient>& wanted,
                         std::optional<int> accumulator = {});

/// The outputs of `program`, with `accumulator` in the place of its own.
Results with_accumulator(const Program& program, const Expr& accumulator);

}  // namespace tenfuse
