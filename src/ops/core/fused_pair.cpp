#include "ops/core/fused_pair.hpp"

#include <utility>

#include "expr/outputs.hpp"
#include "expr/program_data.hpp"
#include "ops/core/apply_gemm.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/sum_to.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

using autograd::Gradients;

/// The `wanted` operands, with the accumulator in the place of `a` and `b`.
Mask as_operands(const Program& program, int count, Mask wanted) {
  const Mask operands = wanted & (bit(count) - 1);
  const Instruction* accumulator = operands == wanted ? nullptr : accumulator_of(program);
  return accumulator == nullptr ? operands : operands | bit(operand_of(program, *accumulator));
}

/// Each operand's tensor, or an undefined one.
std::vector<Tensor> tensors_of(Operands operands, size_t room) {
  std::vector<Tensor> tensors;
  tensors.reserve(operands.size() + room);
  for (const Operand& operand : operands)
    tensors.push_back(operand.is_tensor() ? operand.tensor() : Tensor());
  return tensors;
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

Shape ProgramCall::shape_of(const ProgramOutput& output) const {
  if (output.axis == ReduceAxis::Rows && !reduces_each_matrix) return {shape[-1]};
  Shape own = shape;
  if (output.is_reduced()) own[output.axis == ReduceAxis::Rows ? -2 : -1] = 1;
  return own;
}

Mask ProgramCall::tracked() const {
  return tracked_operands(op, operands) | bit(a_index(), autograd::is_tracked(a)) |
         bit(b_index(), autograd::is_tracked(b));
}

SavedForBackward ProgramCall::plan(Mask wanted) const {
  return plan_saved(program, as_operands(program, a_index(), wanted), saved_dtype);
}

std::vector<Tensor> forward(const ProgramCall& call, Mask wanted) {
  if (!call.a.defined() && !call.reduces_each_matrix)
    return run_map(call.op, call.program, call.shape, call.device, call.operands);
  const auto run = [&](const Program& program) {
    std::vector<Tensor> outputs;
    outputs.reserve(program.outputs().size());
    for (const ProgramOutput& output : program.outputs())
      outputs.push_back(
          empty(call.shape_of(output), {.dtype = output.dtype, .device = call.device}));
    if (call.a.defined()) {
      run_gemm(call, program, outputs);
    } else {
      launch_map(call.op, program, call.shape, call.operands, outputs);
    }
    return outputs;
  };
  return wanted == 0 ? run(call.program) : run(call.plan(wanted).forward);
}

std::vector<Tensor> apply_call(const ProgramCall& call, Mask wanted) {
  const Mask tracked = call.tracked();
  std::vector<Tensor> outputs = forward(call, tracked | wanted);
  if (tracked != 0) ProgramBackward(call, call.plan(tracked | wanted)).record(call, outputs);
  return outputs;
}

ProgramBackward::ProgramBackward(const ProgramCall& call, SavedForBackward plan, Through through)
    : op_(call.op),
      plan_(std::move(plan)),
      shape_(call.shape),
      device_(call.device),
      slots_(call.operands.size()),
      through_(std::move(through)) {
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (!call.operands[i].is_tensor()) slots_[i].number = call.operands[i].number();
    if (const Tensor* x = tensor_of(call.operands[i]))
      slots_[i] = {.shape = x->shape(), .dtype = x->dtype()};
  }
  if (!call.a.defined()) return;
  if (const Instruction* accumulator = accumulator_of(call.program)) {
    const int operand = operand_of(call.program, *accumulator);
    slots_[operand] = {.shape = shape_, .dtype = accumulator->dtype};
    recomputes_ = contains(plan_.operands, operand);
  }
  if (!through_) through_ = matmul_backward(call.a, call.b);
}

std::vector<Tensor> ProgramBackward::saved(const ProgramCall& call, std::span<const Tensor> outputs,
                                           Mask wanted) const {
  std::vector<Tensor> saved = tensors_of(call.operands, outputs.size() + 2);
  for (int i = 0; i < call.a_index(); ++i) {
    if (!contains(plan_.operands, i)) saved[i] = {};
  }
  for (int i = 0; i < std::ssize(outputs); ++i)
    saved.push_back(contains(plan_.outputs, i) ? outputs[i] : Tensor());
  if (through_) {
    saved.push_back(recomputes_ || contains(wanted, call.b_index()) ? call.a : Tensor());
    saved.push_back(recomputes_ || contains(wanted, call.a_index()) ? call.b : Tensor());
  }
  return saved;
}

void ProgramBackward::record(const ProgramCall& call, const std::vector<Tensor>& outputs) && {
  if (plan_.differentiable == 0) return;
  std::vector<Tensor> inputs = tensors_of(call.operands, 2);
  if (through_) inputs.insert(inputs.end(), {call.a, call.b});
  std::vector<Tensor> differentiable = outputs;
  for (int i = 0; i < std::ssize(outputs); ++i) {
    if (!contains(plan_.differentiable, i)) differentiable[i] = {};
  }
  const std::vector<Tensor> tensors = saved(call, outputs, call.tracked());
  autograd::record_node(call.op, differentiable, inputs, tensors,
                        [self = std::move(*this)](const autograd::Backward& backward) {
                          Mask wanted = 0;
                          for (int i = 0; i < std::ssize(backward.wants); ++i)
                            wanted |= bit(i, backward.wants[i]);
                          return self(backward.saved, backward.grads, wanted);
                        });
}

Gradients ProgramBackward::operator()(std::span<const Tensor> saved, std::span<const Tensor> grads,
                                      Mask wanted, const BackwardGemm& given_gemm) const {
  const auto count = static_cast<int>(slots_.size());
  const BackwardGemm gemm =
      recomputes_ ? BackwardGemm{saved.last(2)[0], saved.back(), BackwardGemm::Gives::Accumulator}
                  : given_gemm;
  std::vector<Operand> operands;
  operands.reserve(count + 2 * grads.size());
  for (int i = 0; i < count + std::ssize(grads); ++i) {
    const bool is_number = i < count && slots_[i].number;
    operands.push_back(is_number ? Operand(*slots_[i].number) : Operand(saved[i]));
  }
  Mask given = bit(0, gemm.a.defined() && gemm.gives == BackwardGemm::Gives::Gradient);
  for (int i = 0; i < std::ssize(grads); ++i) {
    const ProgramOutput& output = plan_.forward.outputs()[i];
    const bool is_extreme = output.op == ReduceOp::Max || output.op == ReduceOp::Min;
    const std::span<const Operand> own(operands.data(), count);
    operands.emplace_back(is_extreme && grads[i].defined()
                              ? shared_among_ties(output, grads[i], own, gemm)
                              : grads[i]);
    given |= bit(i, grads[i].defined());
  }
  Gradients gradients =
      run(std::move(operands), given, as_operands(plan_.forward, count, wanted), gemm);
  const Tensor result = std::move(gradients.back());
  gradients.pop_back();
  if (!through_) return gradients;

  std::array<Tensor, 2> below;
  if (const Instruction* accumulator = accumulator_of(plan_.forward)) {
    const Tensor& grad = gradients[operand_of(plan_.forward, *accumulator)];
    if (grad.defined() && (wanted >> count) != 0) {
      below = through_(grad, contains(wanted, count + 1) ? saved.last(2)[0] : Tensor(),
                       contains(wanted, count) ? saved.back() : Tensor());
    }
    if (!contains(wanted, operand_of(plan_.forward, *accumulator)))
      gradients[operand_of(plan_.forward, *accumulator)] = {};
  }
  gradients.insert(gradients.end(), below.begin(), below.end());
  if (gemm.repeats_result) gradients.push_back(result);
  return gradients;
}

// Another kernel may round a term otherwise, so these are compared with an extreme of their own.
Tensor ProgramBackward::shared_among_ties(const ProgramOutput& output, const Tensor& grad,
                                          Operands operands, const BackwardGemm& gemm) const {
  const Program program =
      with_outputs(plan_.forward, {{output.instruction, compute_type(output.dtype)}});
  const Tensor terms = forward(
      {op_, program, shape_, device_, {operands.begin(), operands.end()}, gemm.a, gemm.b}, 0)[0];
  const int64_t axis = output.axis == ReduceAxis::Rows ? -2 : -1;
  const Formula& ties = cached_formula([] {
    const Expr term = Expr::operand(0);
    return (term == Expr::operand(1)) + isnan(term);
  });
  const Tensor is_tie = apply_map(op_, ties, {terms, reduce(output.op, terms, axis, true)})[0];
  return where(is_tie, grad / sum(is_tie, axis, true), 0);
}

Gradients ProgramBackward::run(std::vector<Operand> operands, Mask given, Mask wanted,
                               const BackwardGemm& gemm) const {
  const auto count = static_cast<int>(slots_.size());
  const auto first_gradient = static_cast<int>(count + plan_.forward.outputs().size());
  std::vector<WantedGradient> asked;
  for (int i = 0; i < count; ++i) {
    if (!contains(wanted, i)) continue;
    WantedGradient& each = asked.emplace_back(ask_for(i, slots_[i].shape, slots_[i].dtype, shape_));
    // A layer's GEMM stores the terms anyway, for the layer below.
    if (gemm.a.defined() && !recomputes_ &&
        (each.axis != ReduceAxis::Rows || gemm.a.ndim() != 2 || gemm.b.ndim() != 2))
      each = {i, slots_[i].dtype};
  }
  if (gemm.repeats_result) asked.push_back({count, plan_.forward.outputs()[0].dtype});
  std::optional<int> accumulator;
  if (recomputes_) {
    accumulator = operand_of(plan_.forward, *accumulator_of(plan_.forward));
  } else if (gemm.a.defined()) {
    accumulator = gemm.gives == BackwardGemm::Gives::Gradient ? first_gradient : 0;
  }
  const Derivative& derivative = derive(plan_, given, asked, accumulator);

  // A higher derivative of a function of many operands has more tensors than one kernel takes.
  if (derivative.program && !fits_a_kernel(*derivative.program) &&
      (half_of(given) | half_of(wanted)) != 0) {
    const Mask some_given = half_of(given);
    const Mask some_wanted = some_given != 0 ? 0 : half_of(wanted);
    Gradients first = run(operands, given & ~some_given, wanted & ~some_wanted, gemm);
    const Gradients second = some_given != 0 ? run(operands, some_given, wanted, gemm)
                                             : run(operands, given, some_wanted, gemm);
    for (int i = 0; i < count; ++i) {
      if (second[i].defined()) first[i] = first[i].defined() ? first[i] + second[i] : second[i];
    }
    return first;
  }

  const ProgramCall call{op_,
                         derivative.program ? *derivative.program : plan_.forward,
                         shape_,
                         device_,
                         std::move(operands),
                         gemm.a,
                         gemm.b};
  const std::vector<Tensor> outputs = derivative.program ? apply_call(call) : Gradients();
  Gradients gradients(count + 1);
  for (size_t i = 0; i < asked.size(); ++i) {
    using Kind = Derivative::Source::Kind;
    const auto [kind, index] = derivative.sources[i];
    if (kind == Kind::Absent) continue;
    const int operand = asked[i].operand;
    const Tensor terms = kind == Kind::Given
                             ? broadcast_to(call.operands[first_gradient + index].tensor(), shape_)
                             : outputs[index];
    gradients[operand] = operand == count
                             ? terms
                             : sum_to(terms, slots_[operand].shape).astype(slots_[operand].dtype);
  }
  return gradients;
}

Gradients backward(const ProgramCall& call, const SavedForBackward& plan,
                   std::vector<Tensor> outputs, std::vector<Tensor> grads, Mask wanted,
                   const BackwardGemm& gemm) {
  const std::span<const ProgramOutput> expected = plan.forward.outputs();
  outputs.resize(expected.size());
  grads.resize(expected.size());
  const auto check = [&](const char* name, const Tensor& x, const ProgramOutput& output) {
    if (!x.defined()) return;
    check_same_shape(call.op, name, x, call.shape_of(output));
    check_same_dtype(call.op, name, x, output.dtype);
    if (x.device() != call.device)
      fail<DeviceMismatch>(call.op, name, " is on ", x.device(), "; it must be on ", call.device);
  };
  for (int i = 0; i < std::ssize(expected); ++i) {
    if (contains(plan.outputs, i) && !outputs[i].defined())
      fail<InvalidArgument>(call.op, "backward reads a tensor that forward kept, and got none");
    check("grad", grads[i], expected[i]);
    check("a kept tensor", outputs[i], expected[i]);
  }
  if (gemm.a.defined() && (check_matmul(call.op, gemm.a, gemm.b) != call.shape ||
                           gemm.a.dtype() != call.a.dtype() || gemm.a.device() != call.device)) {
    fail<ShapeMismatch>(call.op, "grad is ", gemm.a.dtype(), ' ', gemm.a.shape(), " on ",
                        gemm.a.device(), ", which is not that of this call's result");
  }
  const ProgramBackward derived(call, plan);
  return derived(derived.saved(call, outputs, wanted), grads, wanted, gemm);
}

}  // namespace tenfuse
