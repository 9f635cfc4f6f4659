#include "ops/fused/experts/groups.hpp"

#include "backend/dispatch.hpp"
#include "expr/program_data.hpp"
#include "ops/core/copy.hpp"
#include "ops/core/program_views.hpp"
#include "ops/core/quantized.hpp"
#include "tenfuse/grouped_gemm_descriptor.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse {
namespace {

using autograd::Backward;
using autograd::Gradients;

/// The fast kernels cut a matrix only between its lines.
Tensor row_major(const Tensor& x) {
  return x.strides()[1] == 1 && x.strides()[0] != 0 ? x.detach() : contiguous(x.detach());
}

std::vector<Tensor> launch(const char* op, GroupedAxis axis, const Tensor& ends, const Tensor& a,
                           const Tensor& b, const Formula& formula, Operands operands) {
  std::vector<Operand> all(1);
  all.insert(all.end(), operands.begin(), operands.end());
  const Program& program = program_for(formula, all, a.dtype());
  const int64_t groups = ends.size(), k = a.shape()[1];
  const Shape shape = {groups, a.shape()[0], b.shape()[-1]};
  std::vector<Tensor> outputs =
      allocate_outputs(program, shape.range(axis == GroupedAxis::M ? 1 : 0, 3), a.device());
  if (shape.numel() == 0) return outputs;
  const std::vector<View> views = gather_views(op, program, shape, all, outputs);
  dispatch(GroupedGemmDesc{.gemm = {program,
                                    broadcast_view(a, {groups, shape[1], k}),
                                    broadcast_view(b, {groups, k, shape[2]}),
                                    std::span(views).subspan(outputs.size()),
                                    gather_scalars(op, program, all),
                                    std::span(views).first(outputs.size()),
                                    {.allow_tf32 = get_allow_tf32()}},
                           .axis = axis,
                           .ends = whole_view(ends)});
  return outputs;
}

}  // namespace

std::vector<Tensor> Groups::gemm(const Tensor& a, const Tensor& b, const Formula& formula,
                                 Operands operands) const {
  return launch(op_, GroupedAxis::M, ends_, row_major(a), as_weight_for(b, a), formula, operands);
}

Tensor Groups::matmul(const Tensor& a, const Tensor& b, const Tensor& addend) const {
  const auto add = [](DType dtype) { return Result{Expr::operand(0) + Expr::operand(1), dtype}; };
  const Tensor y = addend.defined() ? gemm(a, b, cached_formula(add, a.dtype()), {addend})[0]
                                    : gemm(a, b, conversion_to(a.dtype()), {})[0];
  return autograd::record(op_, y, {a, b, addend}, {a, b, ends_}, [op = op_](const Backward& step) {
    const auto& [grads, saved, wants] = step;
    const Groups groups(op, saved[2]);
    return Gradients{wants[0] ? groups.matmul(grads[0], matrix_transpose(saved[1])) : Tensor(),
                     wants[1] ? groups.wgrad(saved[0], grads[0], saved[1].dtype()) : Tensor(),
                     wants[2] ? grads[0] : Tensor()};
  });
}

Tensor Groups::wgrad(const Tensor& left, const Tensor& right, DType dtype) const {
  const Tensor y = launch(op_, GroupedAxis::K, ends_, matrix_transpose(row_major(left)),
                          row_major(right), conversion_to(dtype), {})[0];
  return autograd::record(
      op_, y, {left, right}, {left, right, ends_}, [op = op_](const Backward& step) {
        const auto& [grads, saved, wants] = step;
        const Groups groups(op, saved[2]);
        const Tensor grad = grads[0].astype(saved[0].dtype());
        return Gradients{wants[0] ? groups.matmul(saved[1], matrix_transpose(grad)) : Tensor(),
                         wants[1] ? groups.matmul(saved[0], grad) : Tensor()};
      });
}

Gradients map_gradients(const char* op, const Formula& formula, std::vector<Operand> operands,
                        const Tensor& grad, Mask wanted) {
  const Program& program = program_for(formula, operands);
  const SavedForBackward plan{
      .forward = program, .differentiable = bit(0), .operands = bit(std::ssize(operands)) - 1};
  const Shape shape = broadcast_shape(op, operands);
  return backward({op, program, shape, grad.device(), std::move(operands)}, plan, {}, {grad},
                  wanted);
}

std::vector<Operand> with_numbers(std::vector<Operand> operands,
                                  const ActivationFunction& activation) {
  operands.insert(operands.end(), activation.numbers().begin(), activation.numbers().end());
  return operands;
}

Tensor record_step(const char* op, const std::vector<Tensor>& inputs,
                   const std::vector<Tensor>& outputs, const ActivationFunction& activation,
                   BackwardStep step) {
  std::vector<Tensor> saved = inputs;
  saved.insert(saved.end(), outputs.begin() + 1, outputs.end());
  return autograd::record(op, outputs[0], inputs, saved, [=](const Backward& backward) {
    const std::vector<bool> wanted(backward.wants.begin(), backward.wants.end());
    // What forward kept is outside the graph, so a backward that is recorded does without it.
    const auto kept = backward.saved.subspan(wanted.size());
    return step(backward.grad(), backward.saved.first(wanted.size()),
                kept.first(is_grad_enabled() ? 0 : kept.size()), activation, wanted);
  });
}

}  // namespace tenfuse
