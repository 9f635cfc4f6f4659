// Chooses a route, and records the gradient. Forward keeps two numbers for each query, from which
// backward gets the weights again.

#include <algorithm>
#include <limits>

#include "autograd/engine.hpp"
#include "ops/core/check.hpp"
#include "ops/fused/attention/problem.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::attention {
namespace {

using autograd::Gradients;

/// The tensors that may have a gradient, in the order of `Targets`.
template <class SomeProblem>
auto inputs_of(SomeProblem& problem) {
  std::vector inputs = {&problem.query, &problem.key, &problem.value};
  if (problem.score_mod) {
    for (auto& argument : problem.score_mod->arguments) inputs.push_back(&argument.tensor);
  }
  return inputs;
}

/// The inputs, and then the rest.
std::vector<Tensor*> tensors_of(Problem& problem) {
  std::vector<Tensor*> tensors = inputs_of(problem);
  Masking& masking = problem.masking;
  tensors.insert(tensors.end(), {&problem.dropout.seed, &masking.kv_start, &masking.kv_length,
                                 &masking.q_offset, &masking.blocks, &masking.seen});
  if (masking.function) {
    for (Argument& argument : masking.function->arguments) tensors.push_back(&argument.tensor);
  }
  return tensors;
}

/// Gradients that can be differentiated again.
Gradients recorded_backward(Problem problem, const Upstream& grads,
                            const std::vector<bool>& wanted) {
  const std::vector<Tensor*> inputs = inputs_of(problem);
  std::vector<autograd::Edge> edges;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!wanted[i]) continue;
    // A view of its own, since one input may be another, or depend on it.
    *inputs[i] = reshape(*inputs[i], inputs[i]->shape());
    edges.push_back(inputs[i]->state().edge);
  }
  const AttentionResult result = composite_recorded(problem);
  Tensor total = sum(result.output * grads.output);
  if (grads.lse.defined()) total = total + sum(result.lse * grads.lse);
  const std::vector<Tensor> found =
      autograd::run_backward({.root = total.state().edge,
                              .grad = ones_like(total),
                              .retain_graph = true,
                              .add = [](const Tensor& a, const Tensor& b) { return a + b; }},
                             edges);
  Gradients gradients(inputs.size());
  for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
    if (!wanted[i]) continue;
    gradients[i] = found[next].defined() ? found[next] : zeros_like(*inputs[i]);
    ++next;
  }
  return gradients;
}

/// `problem` has been emptied of its tensors, which are saved before the two results of forward.
Gradients gradients_of(Problem problem, const autograd::Backward& given) {
  const std::vector<Tensor*> tensors = tensors_of(problem);
  for (size_t i = 0; i < tensors.size(); ++i) *tensors[i] = given.saved[i];
  const AttentionSaved saved = {given.saved[tensors.size()], given.saved.back()};
  Upstream grads = {given.grads[0], given.grads[1]};
  if (!grads.output.defined()) grads.output = zeros_like(saved.output);
  return is_grad_enabled() ? recorded_backward(std::move(problem), grads, given.wants)
                           : backward(problem, saved, grads, given.wants);
}

}  // namespace

AttentionSaved forward(const Problem& problem, bool with_statistics) {
  const auto guard = no_grad();
  const Tensor& query = problem.query;
  AttentionSaved results = {laid_out_like(query, problem.value.shape()[3]), {}};
  if (with_statistics) {
    Shape shape = query.shape();
    shape[3] = 2;
    results.statistics =
        empty(shape, {.dtype = compute_type(query.dtype()), .device = query.device()});
  }
  (has_kernel(problem) ? kernel_forward : composite_forward)(problem, results);
  return results;
}

std::vector<Tensor> backward(const Problem& problem, const AttentionSaved& saved,
                             const Upstream& grads, const std::vector<bool>& wanted) {
  const auto guard = no_grad();
  const std::vector<const Tensor*> inputs = inputs_of(problem);
  std::vector<Tensor> gradients(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!wanted[i]) continue;
    const Tensor& x = *inputs[i];
    gradients[i] = i < kFirstArgument ? laid_out_like(x, x.shape()[3]) : empty_like(x);
  }
  std::vector<Tensor> left = gradients;
  const std::span<Tensor> of_operands = std::span(left).first(kFirstArgument);
  if (std::ranges::any_of(of_operands, &Tensor::defined) && has_kernel(problem)) {
    kernel_backward(problem, saved, grads, of_operands);
    std::ranges::fill(of_operands, Tensor());
  }
  if (std::ranges::any_of(left, &Tensor::defined)) composite_backward(problem, saved, grads, left);
  return gradients;
}

AttentionResult attend(const Problem& problem, bool with_lse) {
  const bool is_tracked = std::ranges::any_of(
      inputs_of(problem), [](const Tensor* input) { return autograd::is_tracked(*input); });
  return attend(problem, with_lse, forward(problem, is_tracked || with_lse));
}

AttentionResult attend(const Problem& problem, bool with_lse, const AttentionSaved& results) {
  std::vector<Tensor> inputs;
  for (const Tensor* input : inputs_of(problem)) inputs.push_back(*input);
  const auto& [output, statistics] = results;
  Tensor lse;
  if (with_lse) lse = log_sum_exp(problem.op, select(statistics, 3, 0), select(statistics, 3, 1));
  if (!autograd::any_tracked(inputs)) return {output, lse};

  Problem emptied = problem;
  std::vector<Tensor> saved;
  for (Tensor* tensor : tensors_of(emptied)) saved.push_back(std::exchange(*tensor, {}));
  saved.insert(saved.end(), {output, statistics});
  autograd::record_node(problem.op, {output, lse}, inputs, saved,
                        [emptied = std::move(emptied)](const autograd::Backward& given) {
                          return gradients_of(emptied, given);
                        });
  return {output, lse};
}

void check_saved(const Problem& problem, const AttentionSaved& saved, const Tensor& grad) {
  const char* op = problem.op;
  const Tensor& query = problem.query;
  check_defined(op, {saved.output, saved.statistics});
  common_device(op, {query, saved.output, saved.statistics});
  Shape shape = query.shape();
  shape[3] = problem.value.shape()[3];
  check_same_shape(op, "output", saved.output, shape);
  check_same_dtype(op, "output", saved.output, query.dtype());
  if (grad.defined()) check_alike(op, "grad", grad, saved.output);
  shape[3] = 2;
  check_same_shape(op, "statistics", saved.statistics, shape);
  check_same_dtype(op, "statistics", saved.statistics, compute_type(query.dtype()));
}

Tensor no_statistics(const Problem& problem) {
  const Tensor& query = problem.query;
  Shape shape = query.shape();
  shape[3] = 2;
  return zeros(shape, {.dtype = compute_type(query.dtype()), .device = query.device()});
}

AttentionResult attend_to_nothing(const Problem& problem, const std::vector<Tensor>& captured) {
  const Tensor& query = problem.query;
  const Tensor output = laid_out_like(query, problem.value.shape()[3]);
  assign(output, 0);
  const Tensor lse = full(query.shape().range(0, 3), -std::numeric_limits<double>::infinity(),
                          {.dtype = compute_type(query.dtype()), .device = query.device()});
  std::vector<Tensor> inputs = {query, problem.key, problem.value};
  inputs.insert(inputs.end(), captured.begin(), captured.end());
  if (!autograd::any_tracked(inputs)) return {output, lse};
  autograd::record_node(problem.op, {output, lse}, inputs, inputs,
                        [](const autograd::Backward& given) {
                          Gradients gradients(given.saved.size());
                          for (size_t i = 0; i < gradients.size(); ++i) {
                            if (given.wants[i]) gradients[i] = zeros_like(given.saved[i]);
                          }
                          return gradients;
                        });
  return {output, lse};
}

}  // namespace tenfuse::attention
