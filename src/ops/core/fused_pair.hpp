#pragma once

// The forward and the backward of every program, be it a map or an epilogue. Neither needs the
// tape; `apply` and `ProgramBackward::record` put them on it.

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "autograd/tape.hpp"
#include "expr/derive.hpp"
#include "ops/core/launch.hpp"

namespace tenfuse {

/// A validated run of a program over `shape`. Masks and gradients count its inputs as the operands,
/// then `a`, then `b`.
struct ProgramCall {
  const char* op;
  const Program& program;
  Shape shape;
  Device device;
  /// The accumulator's entry is undefined.
  std::vector<Operand> operands;
  /// What the accumulator is made of. A map has neither.
  Tensor a{};
  Tensor b{};
  /// See `plan_saved`.
  std::optional<DType> saved_dtype{};
  /// Whether a reduction over rows gives a row for each matrix of `shape`, not one for all.
  bool reduces_each_matrix = false;

  Shape shape_of(const ProgramOutput& output) const;
  int a_index() const { return static_cast<int>(operands.size()); }
  int b_index() const { return a_index() + 1; }
  /// The inputs that the tape wants a gradient of.
  Mask tracked() const;
  SavedForBackward plan(Mask wanted) const;
};

/// The results, and after them any value that backward needs for the `wanted` gradients, from one
/// kernel.
std::vector<Tensor> forward(const ProgramCall& call, Mask wanted);
/// `forward`, recorded if an input is tracked.
std::vector<Tensor> apply_call(const ProgramCall& call, Mask wanted = 0);

/// A GEMM that backward runs with the derivative as its epilogue, so that `a @ b` is never stored.
struct BackwardGemm {
  enum class Gives : uint8_t {
    Gradient,     ///< That of the first result.
    Accumulator,  ///< The forward one, again.
  };

  Tensor a{};
  Tensor b{};
  Gives gives = Gives::Gradient;
  /// Whether the kernel also computes the first result again, which then follows the gradients.
  bool repeats_result = false;
};

/// The derived backward of a call. It holds no tensor, and is itself differentiable.
class ProgramBackward {
 public:
  /// From the accumulator's gradient to that of `a`, if `b` is given, and that of `b`, if `a` is.
  using Through =
      std::function<std::array<Tensor, 2>(const Tensor& grad, const Tensor& a, const Tensor& b)>;

  /// `through` defaults to that of `a @ b`.
  ProgramBackward(const ProgramCall& call, SavedForBackward plan, Through through = {});

  /// What `operator()` reads: an entry for each operand, each output, `a` and `b`, most undefined.
  std::vector<Tensor> saved(const ProgramCall& call, std::span<const Tensor> outputs,
                            Mask wanted) const;

  /// The `wanted` gradients, which may include the accumulator's, from those of the outputs.
  autograd::Gradients operator()(std::span<const Tensor> saved, std::span<const Tensor> grads,
                                 Mask wanted, const BackwardGemm& gemm = {}) const;

  /// Hands itself to the tape, as the backward of `outputs`.
  void record(const ProgramCall& call, const std::vector<Tensor>& outputs) &&;

 private:
  struct Slot {
    std::optional<Scalar> number{};
    Shape shape{};
    DType dtype{};
  };

  /// One kernel. `operands` are the derivative's, and the last entry is for a repeated result.
  autograd::Gradients run(std::vector<Operand> operands, Mask given, Mask wanted,
                          const BackwardGemm& gemm) const;

  /// The gradient of each term of the extreme `output`, from `grad`, which ties share.
  Tensor shared_among_ties(const ProgramOutput& output, const Tensor& grad, Operands operands,
                           const BackwardGemm& gemm) const;

  const char* op_;
  SavedForBackward plan_;
  Shape shape_;
  Device device_;
  std::vector<Slot> slots_;
  Through through_;
  /// Whether backward runs the forward GEMM again, since nothing was stored of it.
  bool recomputes_ = false;
};

/// Backward for a caller with a tape of its own, whose tensors are checked first. An output that is
/// not read, and a gradient that there is not, may be undefined, or left off the end.
autograd::Gradients backward(const ProgramCall& call, const SavedForBackward& plan,
                             std::vector<Tensor> outputs, std::vector<Tensor> grads, Mask wanted,
                             const BackwardGemm& gemm = {});

}  // namespace tenfuse
