#include "tenfuse/ops/linear_cross_entropy.hpp"

#include "ops/array/indexing.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/fused/loss/chunk.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/matmul.hpp"
#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/ops/softmax.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace loss {
namespace {

/// A call's tensors, as the caller has them.
struct Inputs {
  Tensor x, weight, target, bias, class_weight;

  Problem problem(const Settings& settings) const {
    return {settings, x, weight, target, bias, class_weight};
  }
  Gradients differentiable() const { return {x, weight, bias}; }
};

template <class Work>
void for_each_chunk(const Problem& problem, const Totals& totals, const Work& work) {
  const int64_t step = rows_per_chunk(problem, totals.gradients[1].defined());
  for (int64_t first = 0; first < problem.rows(); first += step) work(Chunk(problem, first, step));
}

Gradients allocate_gradients(const Problem& problem, const Wanted& wanted) {
  const auto make = [&](bool is_wanted, const Tensor& like, DType dtype) {
    if (!is_wanted || !like.defined()) return Tensor();
    return (problem.rows() == 0 ? zeros : empty)(like.shape(), problem.of(dtype));
  };
  return {make(wanted[0], problem.x, problem.dtype()),
          make(wanted[1], problem.weight, problem.wide()),
          make(wanted[2], problem.bias, problem.wide())};
}

/// Whether forward can make the gradients, and so spare backward the logits' GEMM.
bool differentiates_in_forward(const Problem& problem) {
  return problem.settings.reduction != Reduction::None && !problem.smooths() &&
         problem.dtype() != DType::Float16;
}

std::vector<Tensor> forward(const Inputs& inputs, const Settings& settings, const Wanted& wanted) {
  const auto guard = no_grad();
  const Problem problem = inputs.problem(settings);
  const auto column = [&] { return empty({problem.rows(), 1}, problem.of(problem.wide())); };
  const Tensor divisor =
      settings.reduction == Reduction::Mean ? reshape(problem.mean_divisor(), {}) : Tensor();
  Totals totals{column(), column()};
  if (wanted != Wanted{} && differentiates_in_forward(problem)) {
    totals.gradients = allocate_gradients(problem, wanted);
    const Operand grad = divisor.defined() ? Operand(1.0 / divisor) : 1.0;
    for_each_chunk(problem, totals,
                   [&](const Chunk& chunk) { chunk.evaluate_and_differentiate(grad, totals); });
  } else {
    for_each_chunk(problem, totals, [&](const Chunk& chunk) { chunk.evaluate(totals); });
  }

  Tensor result = reshape(totals.terms, inputs.target.shape());
  if (settings.reduction != Reduction::None) result = sum(result);
  std::vector<Tensor> outputs = {divisor.defined() ? result / divisor : result,
                                 reshape(totals.others, inputs.target.shape())};
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (totals.gradients[i].defined())
      outputs.push_back(reshape(totals.gradients[i], inputs.differentiable()[i].shape()));
  }
  return outputs;
}

/// The gradient of each row's term, as [rows, 1].
Tensor term_gradients(const Problem& problem, const Tensor& grad) {
  const bool is_mean = problem.settings.reduction == Reduction::Mean;
  const Tensor each = reshape(is_mean ? grad / problem.mean_divisor() : grad, {grad.size(), 1});
  return broadcast_to(each, {problem.rows(), 1});
}

Gradients as_inputs(Gradients gradients, const Inputs& inputs) {
  for (size_t i = 0; i < gradients.size(); ++i) {
    const Tensor input = inputs.differentiable()[i];
    if (gradients[i].defined())
      gradients[i] = reshape(gradients[i].astype(input.dtype()), input.shape());
  }
  return gradients;
}

/// `made` has the gradients that forward `had_wanted`, for an upstream gradient of 1.
Gradients scaled(const Inputs& inputs, std::span<const Tensor> made, const Wanted& had_wanted,
                 const Tensor& grad, const Wanted& wanted) {
  const auto product = [](DType dtype) {
    return Result{Expr::operand(0) * Expr::operand(1), dtype};
  };
  Gradients gradients;
  auto next = made.begin();
  for (size_t i = 0; i < gradients.size(); ++i) {
    const Tensor input = inputs.differentiable()[i];
    if (!had_wanted[i] || !input.defined()) continue;
    if (next == made.end()) fail<InvalidArgument>(kOp, "the kept tensors are not this call's");
    check_same_shape(kOp, "a kept gradient", *next, input.shape());
    if (wanted[i])
      gradients[i] = apply_map(kOp, cached_formula(product, input.dtype()), {*next, grad})[0];
    ++next;
  }
  return gradients;
}

Gradients recomputed(const Inputs& inputs, const Settings& settings, const Tensor& others,
                     const Tensor& grad, const Wanted& wanted) {
  const Problem problem = inputs.problem(settings);
  const Totals totals{.gradients = allocate_gradients(problem, wanted)};
  const Tensor column = reshape(others, {problem.rows(), 1}), each = term_gradients(problem, grad);
  for_each_chunk(problem, totals,
                 [&](const Chunk& chunk) { chunk.differentiate(column, each, totals); });
  return as_inputs(totals.gradients, inputs);
}

/// By ops that can be differentiated again, and that hold all the logits.
Gradients composite(const Inputs& inputs, const Settings& settings, const Tensor& grad,
                    const Wanted& wanted) {
  const Problem problem = inputs.problem(settings);
  const Tensor target = expand_dims(problem.target, 1);
  const Tensor is_live = target != settings.ignore_index;
  const Tensor x = where(is_live, problem.x, 0).astype(problem.wide());
  const Tensor weight = problem.weight.astype(problem.wide());
  const Operand bias = problem.bias.defined() ? Operand(problem.bias) : 0.0;
  const std::vector<Tensor> logit =
      apply_map(kOp, problem.formulas().logit,
                problem.with_logit(matmul(x, matrix_transpose(weight)), {bias}));

  const Tensor classes = arange(0, problem.classes(), 1, problem.of(DType::Int64));
  Tensor shares = (classes == target).astype(problem.wide()) * (1 - settings.smoothing) +
                  settings.smoothing / static_cast<double>(problem.classes());
  if (problem.class_weight.defined()) shares = shares * problem.class_weight;
  Tensor factor = sum(shares, 1, true);
  if (settings.z_loss != 0)
    factor = factor + 2 * settings.z_loss * reduce(ReduceOp::LogSumExp, logit[0], 1, true);
  const Tensor d_acc = where(is_live, term_gradients(problem, grad), 0) *
                       (softmax(logit[0], 1) * factor - shares) * logit[1];
  return as_inputs({wanted[0] ? matmul(d_acc, weight) : Tensor(),
                    wanted[1] ? matmul(matrix_transpose(d_acc), x) : Tensor(),
                    wanted[2] ? sum(d_acc, 0) : Tensor()},
                   inputs);
}

void check_gets_no_gradient(const Tensor& class_weight) {
  if (autograd::is_tracked(class_weight))
    fail<InvalidArgument>(kOp, "class_weight requires a gradient, and gets none; detach it");
}

}  // namespace
}  // namespace loss

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& target,
                            const LinearCrossEntropyOptions& options) {
  check_defined(loss::kOp, {x, weight, target});
  loss::check_gets_no_gradient(options.class_weight);
  const loss::Settings settings(options);
  loss::Wanted early = {autograd::is_tracked(x), autograd::is_tracked(weight),
                        autograd::is_tracked(options.bias)};
  if (early[0] && x.size() > steps::kMostKeptGradientBytes / itemsize(x.dtype())) early = {};
  const std::vector<Tensor> outputs =
      loss::forward({x, weight, target, options.bias, options.class_weight}, settings, early);

  std::vector<Tensor> saved = {x, weight, target, options.bias, options.class_weight};
  saved.insert(saved.end(), outputs.begin() + 1, outputs.end());
  return autograd::record(
      loss::kOp, outputs[0], {x, weight, options.bias}, saved,
      [settings, early](const autograd::Backward& backward) {
        const std::span<const Tensor> all = backward.saved, made = all.subspan(6);
        const loss::Inputs inputs{all[0], all[1], all[2], all[3], all[4]};
        const loss::Wanted wanted = {backward.wants[0], backward.wants[1], backward.wants[2]};
        const loss::Gradients found =
            is_grad_enabled() ? loss::composite(inputs, settings, backward.grad(), wanted)
            : made.empty()    ? loss::recomputed(inputs, settings, all[5], backward.grad(), wanted)
                              : loss::scaled(inputs, made, early, backward.grad(), wanted);
        return autograd::Gradients(found.begin(), found.end());
      });
}

std::vector<Tensor> steps::linear_cross_entropy_forward(const Tensor& x, const Tensor& weight,
                                                        const Tensor& target,
                                                        const LinearCrossEntropyOptions& options,
                                                        std::array<bool, 3> wanted) {
  return loss::forward({x, weight, target, options.bias, options.class_weight},
                       loss::Settings(options), wanted);
}

std::array<Tensor, 3> steps::linear_cross_entropy_backward(const Tensor& grad, const Tensor& x,
                                                           const Tensor& weight,
                                                           const Tensor& target,
                                                           const LinearCrossEntropyOptions& options,
                                                           const std::vector<Tensor>& kept,
                                                           std::array<bool, 3> wanted) {
  const auto guard = no_grad();
  if (kept.empty())
    fail<InvalidArgument>(loss::kOp, "backward reads what forward kept, and got nothing");
  check_defined(loss::kOp, {grad, x, weight, target, kept[0]});
  check_same_shape(loss::kOp, "grad", grad,
                   options.reduction == Reduction::None ? target.shape() : Shape{});
  check_same_shape(loss::kOp, "a kept tensor", kept[0], target.shape());
  const loss::Inputs inputs{x, weight, target, options.bias, options.class_weight};
  if (kept.size() == 1)
    return loss::recomputed(inputs, loss::Settings(options), kept[0], grad, wanted);
  return loss::scaled(inputs, std::span(kept).subspan(1), wanted, grad, wanted);
}

}  // namespace tenfuse
