#include "ops/core/apply_map.hpp"

#include <algorithm>

#include "core/layout.hpp"
#include "expr/program_data.hpp"
#include "ops/core/fused_pair.hpp"
#include "ops/core/number_range.hpp"
#include "tenfuse/ops/copy.hpp"

namespace tenfuse {
namespace {

/// Whether the first operand that fills `shape` is images whose channels are last in memory, as a
/// convolution leaves them and best reads them.
bool follows_channels_last(const Shape& shape, Operands operands) {
  if (shape.size() != 4 || shape[1] <= 1 || shape[2] * shape[3] <= 1) return false;
  for (const Operand& operand : operands) {
    const Tensor* x = tensor_of(operand);
    if (x != nullptr && x->shape() == shape && std::ranges::count(x->strides(), 0) == 0)
      return x->strides()[1] == 1;
  }
  return false;
}

/// A copy or a conversion is how one asks for row-major memory, and sums need that too.
bool must_be_row_major(const Program& program) {
  const auto computes = [](const Instruction& step) {
    return step.kind != Instruction::Kind::Input && step.kind != Instruction::Kind::Cast;
  };
  return std::ranges::none_of(program.instructions(), computes) || has_reduction(program);
}

}  // namespace

std::vector<Tensor> run_map(const char* op, const Program& program, const Shape& shape,
                            Device device, Operands operands) {
  std::vector<Tensor> outputs = allocate_outputs(program, shape, device);
  if (follows_channels_last(shape, operands) && !must_be_row_major(program)) {
    const Strides strides = {shape[2] * shape[3] * shape[1], 1, shape[3] * shape[1], shape[1]};
    for (Tensor& output : outputs) output.state().strides = strides;
  }
  launch_map(op, program, shape, operands, outputs);
  return outputs;
}

std::vector<Tensor> apply_map(const char* op, const Formula& formula, Operands operands) {
  check_defined(op, operands);
  const Device device = common_device(op, operands);
  const Shape shape = broadcast_shape(op, operands);
  check_numbers(op, formula, operands);
  const Program& program = program_for(formula, operands);
  if (tracked_operands(op, operands) == 0) return run_map(op, program, shape, device, operands);
  return apply_call({op, program, shape, device, {operands.begin(), operands.end()}});
}

void write_map(const char* op, const Formula& formula, Operands operands,
               autograd::TensorList targets) {
  check_numbers(op, formula, operands);
  std::vector<Operand> safe(operands.begin(), operands.end());
  for (const Tensor& target : targets) {
    check_writable_tensor(op, target);
    for (Operand& operand : safe) {
      const Tensor* x = tensor_of(operand);
      if (x != nullptr && !is_same_view(*x, target) && may_overlap(*x, target))
        operand = clone(x->detach());
    }
  }
  launch_map(op, program_for(formula, safe), targets[0].shape(), safe, targets);
  for (const Tensor& target : targets) target.storage()->mark_written();
}

Mask tracked_operands(const char* op, Operands operands) {
  if (operands.size() > kMaskBits) {
    fail<InvalidArgument>(op, "this derivative is of too high an order for one expression");
  }
  Mask tracked = 0;
  for (int i = 0; i < std::ssize(operands); ++i) {
    if (operands[i].is_tensor() && autograd::is_tracked(operands[i].tensor())) tracked |= bit(i);
  }
  return tracked;
}

}  // namespace tenfuse
