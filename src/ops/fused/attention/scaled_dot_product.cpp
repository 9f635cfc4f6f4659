// `scaled_dot_product_attention`, with the tape and without.

#include <algorithm>
#include <limits>

#include "autograd/tape.hpp"
#include "ops/core/check.hpp"
#include "ops/fused/attention/problem.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

using attention::Problem;
using attention::ScoreFunction;

constexpr const char* kSdpa = "scaled_dot_product_attention";

Shape check_inputs(const AttentionInputs& inputs) {
  const auto& [query, key, value, options, seed] = inputs;
  const Shape scores =
      attention::check_operands(kSdpa, query, key, value, options.enable_gqa, options.dropout_p);
  const Tensor& mask = options.attn_mask;
  if (!mask.defined()) return scores;
  common_device(kSdpa, {query, mask});
  if (is_integer(mask.dtype())) {
    fail<DTypeMismatch>(kSdpa, "attn_mask is ", mask.dtype(), "; it must be bool or floating");
  }
  check_broadcasts(kSdpa, "attn_mask", mask, scores);
  return scores;
}

/// One number added to all of a query's scores changes nothing. Its slopes would sum to noise.
bool has_no_effect(const Tensor& mask) { return mask.shape()[-1] == 1; }

Tensor with_zero_gradient(const Tensor& mask) {
  return autograd::record(kSdpa, mask.detach(), {mask}, {}, [](const autograd::Backward& backward) {
    return autograd::Gradients{zeros_like(backward.grad())};
  });
}

Problem problem_of(const AttentionInputs& inputs, const Shape& scores, const Generator& generator) {
  const auto& [query, key, value, options, seed] = inputs;
  Problem problem = attention::make_problem(kSdpa, query, key, value, scores, options.scale,
                                            options.dropout_p, seed, generator);
  problem.masking.causal = options.is_causal;
  if (!options.attn_mask.defined() || scores.numel() == 0) return problem;

  const Tensor mask = attention::with_four_axes(options.attn_mask, scores);
  ScoreFunction& visible = problem.masking.function.emplace();
  visible.value = visible.tensor(mask.detach());
  if (is_floating(mask.dtype())) {
    visible.value = visible.value.astype(compute_type(mask.dtype())) !=
                    -std::numeric_limits<double>::infinity();
    ScoreFunction& score = problem.score_mod.emplace();
    const Expr bias = score.tensor(has_no_effect(mask) ? with_zero_gradient(mask) : mask);
    score.value = score.value + bias.astype(compute_type(query.dtype()));
  }
  attention::Grid grid = problem.grid();
  classify(grid, problem.masking);
  return problem;
}

Problem problem_of_steps(const AttentionInputs& inputs) {
  const auto& [query, key, value, options, seed] = inputs;
  const Shape scores = check_inputs(inputs);
  const Tensor& mask = options.attn_mask;
  const bool is_regular = query.ndim() == 4 && key.ndim() == 4 && value.ndim() == 4 &&
                          query.shape().range(0, 3) == scores.range(0, 3) &&
                          key.shape().range(0, 2) == value.shape().range(0, 2) &&
                          key.shape()[0] == scores[0] && (!mask.defined() || mask.ndim() == 4);
  if (!is_regular) {
    fail<ShapeMismatch>(kSdpa, "query is ", query.shape(), ", key is ", key.shape(), ", value is ",
                        value.shape(), "; its steps take four axes, and broadcast only the mask");
  }
  if (options.dropout_p > 0 && !seed.defined())
    fail<InvalidArgument>(kSdpa, "its steps need a dropout_seed for dropout");
  return problem_of(inputs, scores, default_generator());
}

Tensor output_of(const Problem& problem, const Tensor& mask) {
  if (problem.scores().numel() == 0) return attend_to_nothing(problem, {mask}).output;
  return attend(problem, false).output;
}

}  // namespace

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options, const Generator& generator) {
  const AttentionInputs inputs = {query, key, value, options};
  Shape shape = check_inputs(inputs);
  const Problem problem = problem_of(inputs, shape, generator);
  const Tensor output = output_of(problem, options.attn_mask);
  shape[-1] = value.shape()[-1];
  return shape.size() == 4 ? output : reshape(output, shape);
}

AttentionSaved attention_forward(const AttentionInputs& inputs, bool for_backward) {
  const auto guard = no_grad();
  const Problem problem = problem_of_steps(inputs);
  if (problem.scores().numel() > 0) return forward(problem, for_backward);
  return {attend_to_nothing(problem, {}).output, for_backward ? no_statistics(problem) : Tensor()};
}

Tensor attention_recorded(const AttentionInputs& inputs) {
  return output_of(problem_of_steps(inputs), inputs.options.attn_mask);
}

std::array<Tensor, 4> attention_backward(const AttentionInputs& inputs, const AttentionSaved& saved,
                                         const Tensor& grad, std::array<bool, 4> wanted) {
  const auto guard = no_grad();
  const Problem problem = problem_of_steps(inputs);
  const Tensor &query = inputs.query, &mask = inputs.options.attn_mask;
  check_defined(kSdpa, {grad});
  check_saved(problem, saved, grad);
  const bool is_empty = problem.scores().numel() == 0;
  if (wanted[3] && !(mask.defined() && is_floating(mask.dtype())))
    fail<InvalidArgument>(kSdpa, "only a floating attn_mask has a gradient");

  std::array<Tensor, 4> gradients;
  const bool of_mask = wanted[3] && !is_empty && !has_no_effect(mask);
  if (is_empty) {
    const std::array operands = {query, inputs.key, inputs.value};
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!wanted[i]) continue;
      gradients[i] = attention::laid_out_like(operands[i], operands[i].shape()[3]);
      assign(gradients[i], 0);
    }
  } else {
    const std::vector<Tensor> found =
        backward(problem, {saved.output, contiguous(saved.statistics)}, {grad, {}},
                 {wanted[0], wanted[1], wanted[2], false, of_mask});
    gradients = {found[0], found[1], found[2], of_mask ? found.back() : Tensor()};
  }
  if (wanted[3] && !of_mask) gradients[3] = zeros_like(mask);
  return gradients;
}

}  // namespace tenfuse
