#pragma once

// Runs formulas over tensors. Every elementwise op, and its gradient, goes through here.

#include <optional>
#include <vector>

#include "autograd/tape.hpp"
#include "expr/derive.hpp"
#include "ops/core/launch.hpp"

namespace tenfuse {

/// The formula's results over the broadcast operands, in one differentiable kernel.
std::vector<Tensor> apply_map(const char* op, const Formula& formula, Operands operands);

/// Writes the formula's results into `targets`, which share a shape that the operands broadcast to,
/// and have the results' dtypes. An operand may overlap them. Nothing is recorded.
void write_map(const char* op, const Formula& formula, Operands operands,
               autograd::TensorList targets);

/// The operands that need a gradient.
Mask tracked_operands(const char* op, Operands operands);

/// The backward of one run of a program, be it a map or an epilogue. It holds no tensor.
class ProgramGradient {
 public:
  /// `accumulator` is the dtype of operand 0, if that is one.
  ProgramGradient(const char* op, const SavedForBackward& keeping, const Shape& shape,
                  Operands operands, std::optional<DType> accumulator = {});

  /// What the tape must keep: an entry for each operand and each output, most of them undefined.
  std::vector<Tensor> to_save(Operands operands, std::span<const Tensor> outputs) const;
  /// `outputs`, with those that have no gradient left undefined.
  std::vector<Tensor> differentiable(std::vector<Tensor> outputs) const;

  /// The gradient of each `wanted` operand, in one kernel. `saved` begins with `to_save`'s entries.
  autograd::Gradients operator()(std::span<const Tensor> grads, std::span<const Tensor> saved,
                                 Mask wanted) const;

 private:
  struct Slot {
    std::optional<Scalar> number{};
    Shape shape{};
    DType dtype{};
  };

  autograd::Gradients run(Operands operands, Device device, Mask given, Mask wanted) const;
  autograd::Gradients run_in_halves(Operands operands, Device device, Mask given,
                                    Mask wanted) const;

  const char* op_;
  SavedForBackward keeping_;
  Shape shape_;
  std::vector<Slot> slots_;
};

/// Each operand's tensor, or an undefined one.
std::vector<Tensor> tensors_of(Operands operands);
/// The inputs whose gradients `backward` wants.
Mask wanted_mask(const autograd::Backward& backward);

}  // namespace tenfuse
