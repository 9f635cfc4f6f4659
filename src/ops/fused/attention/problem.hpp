#pragma once

// One validated attention over four axes, and the two routes that compute it.

#include <array>
#include <optional>

#include "ops/fused/attention/masking.hpp"
#include "tenfuse/ops/attention_steps.hpp"

namespace tenfuse::attention {

struct Dropout {
  double chance = 0;
  /// The key and the first counter; undefined without dropout.
  Tensor seed{};
  /// Each score has a counter of its own, in row-major order. This problem may be the part from
  /// `first_query` on of one with `queries` queries.
  int64_t queries = 0;
  int64_t first_query = 0;

  double gain() const { return chance < 1 ? 1 / (1 - chance) : 0.0; }
  /// Whether a weight is kept, as a formula of `operands`.
  static const Formula& formula();
  std::vector<Operand> operands(const Shape& scores, const Chunk& chunk) const;
};

/// The operands are as in AttentionDesc, but a width may be 0.
struct Problem {
  const char* op;
  Tensor query;
  Tensor key;
  Tensor value;
  double scale;
  Dropout dropout{};
  std::optional<ScoreFunction> score_mod{};
  Masking masking{};

  Shape scores() const {
    return {query.shape()[0], query.shape()[1], query.shape()[2], key.shape()[2]};
  }
  Grid grid() const { return {op, scores(), query.device()}; }
};

/// The gradients that arrive; `lse` may be undefined.
using Upstream = AttentionResult;

/// One for the query, the key, the value, and each argument of the `score_mod`. Those that are
/// wanted are allocated, and a route fills them in.
using Targets = std::span<const Tensor>;
inline constexpr int kFirstArgument = 3;

/// Whether the device's backend has a kernel for it.
bool has_kernel(const Problem& problem);
void kernel_forward(const Problem& problem, const AttentionSaved& results);
/// Fills in the first three targets.
void kernel_backward(const Problem& problem, const AttentionSaved& saved, const Upstream& grads,
                     Targets targets);

void composite_forward(const Problem& problem, const AttentionSaved& results);
void composite_backward(const Problem& problem, const AttentionSaved& saved, const Upstream& grads,
                        Targets targets);
/// Forward by recorded ops, which keep the weights, and can be differentiated any number of times.
AttentionResult composite_recorded(const Problem& problem);
/// From a query's largest score and its sum of powers.
Tensor log_sum_exp(const char* op, const Tensor& largest, const Tensor& totals);

/// These two choose a route, and record nothing. The scores are not empty, and a mask function has
/// been classified.
AttentionSaved forward(const Problem& problem, bool with_statistics);
std::vector<Tensor> backward(const Problem& problem, const AttentionSaved& saved,
                             const Upstream& grads, const std::vector<bool>& wanted);
/// `forward`, with its gradient recorded.
AttentionResult attend(const Problem& problem, bool with_lse);
/// The same, given what `forward` gave.
AttentionResult attend(const Problem& problem, bool with_lse, const AttentionSaved& results);
/// Checks what a caller has kept for backward, and the gradient of the output if it is defined.
void check_saved(const Problem& problem, const AttentionSaved& saved, const Tensor& grad);
/// What backward gets where there is no score.
Tensor no_statistics(const Problem& problem);
/// The same where there is no score. The `captured` tensors get gradients of zero.
AttentionResult attend_to_nothing(const Problem& problem, const std::vector<Tensor>& captured);

/// A new dense tensor with rows of `width`, whose other axes lie in memory as those of `x` do.
/// Heads that were split by a view can then be joined by one.
Tensor laid_out_like(const Tensor& x, int64_t width);

/// Checks operands of any rank. Returns the shape of their scores, [..., L, S].
Shape check_operands(const char* op, const Tensor& query, const Tensor& key, const Tensor& value,
                     bool enable_gqa, double dropout_p);
/// `x`, which broadcasts to `scores` but for its last two axes, with all the axes before the heads
/// as one.
Tensor with_four_axes(const Tensor& x, const Shape& scores);
/// The problem of checked operands, with no mask and no function. `seed` may be undefined.
Problem make_problem(const char* op, const Tensor& query, const Tensor& key, const Tensor& value,
                     const Shape& scores, std::optional<double> scale, double dropout_p,
                     const Tensor& seed, const Generator& generator);

}  // namespace tenfuse::attention
