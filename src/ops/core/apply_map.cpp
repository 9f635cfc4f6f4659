#include "ops/core/apply_map.hpp"

#include <algorithm>

#include "core/layout.hpp"
#include "expr/program_data.hpp"
#include "ops/core/sum_to.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

using autograd::Gradients;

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

std::vector<Tensor> apply_program(const char* op, const Program& program, const Shape& shape,
                                  Device device, Operands operands) {
  std::vector<Tensor> outputs = allocate_outputs(program, shape, device);
  if (follows_channels_last(shape, operands) && !must_be_row_major(program)) {
    const Strides strides = {shape[2] * shape[3] * shape[1], 1, shape[3] * shape[1], shape[1]};
    for (Tensor& output : outputs) output.state().strides = strides;
  }
  launch_map(op, program, shape, operands, outputs);
  const Mask tracked = tracked_operands(op, operands);
  if (tracked == 0) return outputs;
  const SavedForBackward keeping = plan_saved(program, tracked);
  if (keeping.differentiable == 0) return outputs;
  const ProgramGradient gradient(op, keeping, shape, operands);
  autograd::record_node(op, gradient.differentiable(outputs), tensors_of(operands),
                        gradient.to_save(operands, outputs),
                        [gradient](const autograd::Backward& backward) {
                          return gradient(backward.grads, backward.saved, wanted_mask(backward));
                        });
  return outputs;
}

/// Has the kernel do as much as it can of the sum from `shape` to the operand's own. What it leaves
/// to `sum_to` stays in the wider type.
WantedGradient ask_for(int operand, const Shape& own, DType dtype, const Shape& shape) {
  const int64_t size = own.numel();
  if (size == shape.numel() || shape.numel() == 0) return {operand, dtype};
  const int64_t columns = shape[-1];
  const int64_t rows = shape.numel() / columns;
  const int64_t own_columns = own.empty() ? 1 : own[-1];
  const auto unless_partial = [&](int64_t left) {
    return left == size ? dtype : compute_type(dtype);
  };
  if (size == own_columns && (own_columns == columns || rows >= columns)) {
    return {operand, unless_partial(columns), ReduceAxis::Rows};
  }
  if (own_columns < columns) return {operand, unless_partial(rows), ReduceAxis::Columns};
  return {operand, compute_type(dtype)};
}

/// About half of the set's members; none if it has only one.
Mask half_of(Mask set) {
  Mask half = 0;
  int seen = 0;
  for (int i = 0; i < kMaskBits; ++i) {
    if (contains(set, i) && seen++ % 2 == 1) half |= bit(i);
  }
  return half;
}

}  // namespace

std::vector<Tensor> apply_map(const char* op, const Formula& formula, Operands operands) {
  check_defined(op, operands);
  const Device device = common_device(op, operands);
  const Shape shape = broadcast_shape(op, operands);
  return apply_program(op, program_for(formula, operands), shape, device, operands);
}

void write_map(const char* op, const Formula& formula, Operands operands,
               autograd::TensorList targets) {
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

std::vector<Tensor> tensors_of(Operands operands) {
  std::vector<Tensor> tensors;
  tensors.reserve(operands.size() + 1);
  for (const Operand& operand : operands)
    tensors.push_back(operand.is_tensor() ? operand.tensor() : Tensor());
  return tensors;
}

Mask wanted_mask(const autograd::Backward& backward) {
  Mask wanted = 0;
  for (int i = 0; i < std::ssize(backward.wants); ++i) {
    if (backward.wants[i]) wanted |= bit(i);
  }
  return wanted;
}

ProgramGradient::ProgramGradient(const char* op, const SavedForBackward& keeping,
                                 const Shape& shape, Operands operands,
                                 std::optional<DType> accumulator)
    : op_(op), keeping_(keeping), shape_(shape), slots_(operands.size()) {
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].is_tensor()) slots_[i].number = operands[i].number();
    if (const Tensor* x = tensor_of(operands[i]))
      slots_[i] = {.shape = x->shape(), .dtype = x->dtype()};
  }
  if (accumulator) slots_[0] = {.shape = shape, .dtype = *accumulator};
}

std::vector<Tensor> ProgramGradient::to_save(Operands operands,
                                             std::span<const Tensor> outputs) const {
  std::vector<Tensor> saved = tensors_of(operands);
  for (int i = 0; i < std::ssize(operands); ++i) {
    if (!contains(keeping_.operands, i)) saved[i] = {};
  }
  for (int i = 0; i < std::ssize(outputs); ++i) {
    saved.push_back(contains(keeping_.outputs, i) ? outputs[i] : Tensor());
  }
  return saved;
}

std::vector<Tensor> ProgramGradient::differentiable(std::vector<Tensor> outputs) const {
  for (int i = 0; i < std::ssize(outputs); ++i) {
    if (!contains(keeping_.differentiable, i)) outputs[i] = {};
  }
  return outputs;
}

Gradients ProgramGradient::operator()(std::span<const Tensor> grads, std::span<const Tensor> saved,
                                      Mask wanted) const {
  std::vector<Operand> operands;
  operands.reserve(slots_.size() + 2 * grads.size());
  for (size_t i = 0; i < slots_.size() + grads.size(); ++i) {
    const bool is_number = i < slots_.size() && slots_[i].number;
    operands.push_back(is_number ? Operand(*slots_[i].number) : Operand(saved[i]));
  }
  Mask given = 0;
  Device device;
  for (int i = 0; i < std::ssize(grads); ++i) {
    operands.emplace_back(grads[i]);
    if (!grads[i].defined()) continue;
    given |= bit(i);
    device = grads[i].device();
  }
  return run(operands, device, given, wanted);
}

Gradients ProgramGradient::run(Operands operands, Device device, Mask given, Mask wanted) const {
  std::vector<WantedGradient> asked;
  for (int i = 0; i < std::ssize(slots_); ++i) {
    if (contains(wanted, i)) asked.push_back(ask_for(i, slots_[i].shape, slots_[i].dtype, shape_));
  }
  const Derivative& derivative = derive(keeping_, given, asked);
  std::vector<Tensor> outputs;
  if (derivative.program) {
    if (!fits_a_kernel(*derivative.program) && (half_of(given) | half_of(wanted)) != 0) {
      return run_in_halves(operands, device, given, wanted);
    }
    outputs = apply_program(op_, *derivative.program, shape_, device, operands);
  }
  const std::span<const Operand> grads = operands.last(keeping_.forward.outputs().size());
  Gradients gradients(slots_.size());
  for (size_t i = 0; i < asked.size(); ++i) {
    using Kind = Derivative::Source::Kind;
    const auto [kind, index] = derivative.sources[i];
    if (kind == Kind::Absent) continue;
    const Slot& slot = slots_[asked[i].operand];
    const Tensor terms =
        kind == Kind::Given ? broadcast_to(grads[index].tensor(), shape_) : outputs[index];
    gradients[asked[i].operand] = sum_to(terms, slot.shape).astype(slot.dtype);
  }
  return gradients;
}

// A higher derivative of a function of many operands has more tensors than one kernel takes.
Gradients ProgramGradient::run_in_halves(Operands operands, Device device, Mask given,
                                         Mask wanted) const {
  const Mask some_given = half_of(given);
  const Mask some_wanted = some_given != 0 ? 0 : half_of(wanted);
  Gradients first = run(operands, device, given & ~some_given, wanted & ~some_wanted);
  const Gradients second = some_given != 0 ? run(operands, device, some_given, wanted)
                                           : run(operands, device, given, some_wanted);
  for (size_t i = 0; i < first.size(); ++i) {
    if (second[i].defined()) first[i] = first[i].defined() ? first[i] + second[i] : second[i];
  }
  return first;
}

}  // namespace tenfuse
