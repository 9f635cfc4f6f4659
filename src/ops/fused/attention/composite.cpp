// Attention from GEMMs with epilogues, over chunks of queries. Tensors have five axes here,
// [batch, groups, heads of a group, rows, columns], so that a group's keys broadcast.

#include <algorithm>
#include <limits>

#include "expr/slopes.hpp"
#include "ops/array/joining.hpp"
#include "ops/core/apply_gemm.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/sum_to.hpp"
#include "ops/fused/attention/problem.hpp"
#include "ops/nn/row_shift.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::attention {
namespace {

constexpr double kMasked = -std::numeric_limits<double>::infinity();
/// The size of one array of a chunk's scores. Backward has three, and one for each gradient of an
/// argument.
constexpr int64_t kChunkBytes = int64_t{96} << 20;
constexpr int64_t kFewestQueries = 64;

Expr divisor(const Expr& total) { return where(total == 0, 1, total); }

Expr power_of(const Expr& score, const Expr& largest) {
  return exp(score - where(largest == kMasked, 0, largest));
}

Tensor rows_of(const Tensor& x, int64_t first, int64_t last) { return slice(x, -2, first, last); }
Tensor rows_of(const Tensor& x, const Chunk& chunk) { return rows_of(x, chunk.first, chunk.last); }

Tensor join_groups(const Tensor& x) { return flatten(x, 1, 2); }

/// The operands of an epilogue, after its accumulator.
class Terms {
 public:
  Expr add(Operand operand) {
    operands_.push_back(std::move(operand));
    return Expr::operand(static_cast<int>(operands_.size()));
  }

  Program compile(const Expr& value, DType dtype) const {
    std::vector<Operand> all(1);
    all.insert(all.end(), operands_.begin(), operands_.end());
    return program_for(Formula(Result{value, dtype}), all, dtype);
  }

  /// After `a @ bᵀ`.
  std::vector<Tensor> apply(const char* op, const Tensor& a, const Tensor& b,
                            Results results) const {
    return apply_gemm(op, a, matrix_transpose(b), Formula(std::move(results)), operands_);
  }

 private:
  std::vector<Operand> operands_;
};

/// A chunk's softmax, and its product with the values.
struct Attended {
  Tensor output;
  Tensor largest;
  Tensor totals;
};

class Composite {
 public:
  explicit Composite(const Problem& problem)
      : problem_(problem),
        op_(problem.op),
        grid_(problem.grid()),
        dtype_(problem.query.dtype()),
        wide_(compute_type(dtype_)),
        visibility_(problem.masking.visibility()),
        query_(in_groups(problem.query)) {}

  std::vector<Chunk> chunks() const {
    std::vector<Chunk> chunks =
        chunks_of(grid_.shape(), kChunkBytes / itemsize(wide_), kFewestQueries);
    if (problem_.masking.causal && !problem_.masking.q_offset.defined()) {
      for (Chunk& chunk : chunks) chunk.keys = std::min(chunk.keys, chunk.last);
    }
    return chunks;
  }

  /// The key and the value, with zeros for what no query sees: a weight of 0 would not hide a NaN.
  std::array<Tensor, 2> used_keys() {
    Masking limits = problem_.masking;
    limits.function.reset();
    limits.causal &= limits.q_offset.defined();
    Tensor used;
    if (const std::optional<ScoreFunction> in_reach = limits.visibility()) {
      Chunk last = grid_.whole();
      last.first = last.last - 1;
      used = grid_.evaluate(*in_reach, last, DType::Bool);
    }
    if (problem_.masking.function) {
      const Tensor seen = problem_.masking.seen_by(problem_.key.shape()[kHeads]);
      used = used.defined() ? used & seen : seen;
    }
    const auto cleaned = [&](const Tensor& x) {
      return expand_dims(used.defined() ? where(matrix_transpose(used), x, 0) : x, 2);
    };
    return {cleaned(problem_.key), cleaned(problem_.value)};
  }

  Attended attend(const Chunk& chunk, const std::array<Tensor, 2>& keys) {
    Terms terms;
    const Scores scores = add_scores(terms, chunk);
    const Tensor masked =
        terms.apply(op_, rows_of(query_, chunk), rows_of(keys[0], 0, chunk.keys),
                    {{where(scores.visible, scores.modified, kMasked), wide_}})[0];
    const Tensor largest = row_shift(masked);
    const auto weigh = [](DType dtype) {
      const Expr power = power_of(Expr::operand(0), Expr::operand(1));
      return Results{{power, dtype}, {power, compute_type(dtype), ReduceAxis::Columns}};
    };
    std::vector<Tensor> weights = apply_map(op_, cached_formula(weigh, dtype_), {masked, largest});
    if (problem_.dropout.seed.defined()) weights[0] = weights[0] * kept(chunk);
    const auto divide = [](DType dtype) {
      const auto [acc, total, gain] = operands<3>();
      return Result{acc * gain / divisor(total), dtype};
    };
    return {apply_gemm(op_, weights[0], rows_of(keys[1], 0, chunk.keys),
                       cached_formula(divide, dtype_), {weights[1], problem_.dropout.gain()})[0],
            largest, weights[1]};
  }

  void backward(const AttentionSaved& saved, const Upstream& grads, Targets targets) {
    const bool of_operands = std::ranges::any_of(targets.first(kFirstArgument), &Tensor::defined);
    const auto [key, value] =
        of_operands ? used_keys()
                    : std::array{expand_dims(problem_.key, 2), expand_dims(problem_.value, 2)};
    const Tensor wide_key = targets[0].defined() ? key.astype(wide_) : Tensor();
    const Tensor grad = in_groups(grads.output), statistics = in_groups(saved.statistics);
    const Tensor row_sums = in_groups(weighted_sums(saved.output, grads));
    const std::vector<Tensor> sums = start_sums(targets);

    for (const Chunk& chunk : chunks()) {
      const std::vector<Tensor> terms = score_gradients(
          chunk, rows_of(key, 0, chunk.keys), rows_of(value, 0, chunk.keys), rows_of(grad, chunk),
          rows_of(statistics, chunk), rows_of(row_sums, chunk), targets);
      if (targets[0].defined()) {
        const auto rounded = [](DType dtype) { return Result{Expr::operand(0), dtype}; };
        write_gemm(gemm_call(op_, terms[0], rows_of(wide_key, 0, chunk.keys),
                             cached_formula(rounded, dtype_), {}),
                   rows_of(in_groups(targets[0]), chunk));
      }
      // A query with no key adds nothing, even if it or its gradient is NaN.
      const auto with_keys = [&](const Tensor& x) {
        return where(slice(rows_of(statistics, chunk), -1, 1, 2) == 0, 0, rows_of(x, chunk));
      };
      if (targets[1].defined()) accumulate_gemm(terms[1], with_keys(query_), sums[1]);
      if (targets[2].defined()) accumulate_gemm(terms[2], with_keys(grad), sums[2]);
      for (size_t i = kFirstArgument; i < targets.size(); ++i) {
        if (terms[i].defined()) add_terms(chunk, terms[i], i - kFirstArgument, sums[i]);
      }
    }
    for (size_t i = 1; i < targets.size(); ++i) {
      if (targets[i].defined() && targets[i].dtype() != sums[i].dtype())
        assign(targets[i], sums[i]);
    }
  }

 private:
  struct Scores {
    Expr scaled;
    Expr modified;
    Expr visible;
  };

  Tensor in_groups(const Tensor& x) const {
    Shape shape = x.shape();
    const int64_t groups = shape[kHeads] == 1 ? 1 : problem_.key.shape()[kHeads];
    shape[kHeads] /= groups;
    shape.insert(kHeads, groups);
    return reshape(x, shape);
  }

  Tensor kept(const Chunk& chunk) const {
    return in_groups(
        apply_map(op_, Dropout::formula(), problem_.dropout.operands(grid_.shape(), chunk))[0]);
  }

  /// `terms` is empty, so that the `score_mod`'s arguments keep their numbers.
  Scores add_scores(Terms& terms, const Chunk& chunk) {
    const ScoreFunction function = problem_.score_mod.value_or(ScoreFunction{});
    const std::vector<Operand> arguments = grid_.operands(function, chunk);
    for (const Operand& operand : std::span(arguments).subspan(1))
      terms.add(operand.is_tensor() ? in_groups(operand.tensor()) : operand);
    Expr scaled = Expr::operand(0).astype(wide_) * terms.add(problem_.scale), visible = true;
    if (visibility_) {
      visible = terms.add(in_groups(grid_.evaluate(*visibility_, chunk, DType::Bool)));
      // A derived backward would otherwise multiply 0 by the slope at a hidden score, NaN or not.
      if (problem_.score_mod) scaled = where(visible, scaled, 0);
    }
    return {scaled, substitute(function.value, 0, scaled).astype(wide_), visible};
  }

  /// What the softmax's backward sums over a row of weights, which is also a sum over the much
  /// shorter row of the output.
  Tensor weighted_sums(const Tensor& output, const Upstream& grads) const {
    const auto dot = [](DType wide) {
      return Result{Expr::operand(0) * Expr::operand(1), wide, ReduceAxis::Columns};
    };
    const Tensor sums = apply_map(op_, cached_formula(dot, wide_), {grads.output, output})[0];
    return grads.lse.defined() ? sums - expand_dims(grads.lse, -1) : sums;
  }

  /// Zeros for each gradient that adds up over the chunks: in float32 at least, unless each
  /// element gets only one term.
  std::vector<Tensor> start_sums(Targets targets) const {
    std::vector<Tensor> sums(targets.size());
    for (size_t i = 1; i < targets.size(); ++i) {
      const Tensor& target = targets[i];
      if (!target.defined()) continue;
      const DType dtype = compute_type(target.dtype());
      const bool once = i >= kFirstArgument && target.shape()[kQueries] > 1;
      sums[i] = once || dtype == target.dtype()
                    ? target
                    : empty(target.shape(), {.dtype = dtype, .device = target.device()});
      assign(sums[i], 0);
    }
    return sums;
  }

  /// For each wanted target, what it needs of each score: the gradient of `query @ keyᵀ`, the
  /// weight, or an argument's term. None is rounded to half precision, where it could underflow.
  std::vector<Tensor> score_gradients(const Chunk& chunk, const Tensor& key, const Tensor& value,
                                      const Tensor& grad, const Tensor& statistics,
                                      const Tensor& row_sums, Targets targets) {
    const Tensor keeps = problem_.dropout.seed.defined() ? kept(chunk) : Tensor();
    const auto dropped = [&](Terms& terms, const Expr& x) {
      return keeps.defined() ? where(terms.add(keeps), x * terms.add(problem_.dropout.gain()), 0)
                             : x;
    };
    Terms first;
    const Expr d_weight = dropped(first, Expr::operand(0));
    const Tensor centered =
        first.apply(op_, grad, value, {{d_weight - first.add(row_sums), wide_}})[0];

    Terms terms;
    const Scores scores = add_scores(terms, chunk);
    const std::map<int, Expr> slope =
        slopes(terms.compile(problem_.score_mod.value_or(ScoreFunction{}).value, wide_), ~Mask{0});
    const Expr largest = terms.add(slice(statistics, -1, 0, 1));
    const Expr total = terms.add(slice(statistics, -1, 1, 2));
    const Expr counts = scores.visible & (scores.modified != kMasked);
    // A fused multiply-add could leave the largest score a rounding error above itself, which for a
    // huge one would overflow.
    const Expr weight = power_of(minimum(scores.modified, largest), largest) * (1 / divisor(total));
    const Expr d_score = weight * terms.add(centered);

    Results results;
    const auto ask = [&](const Expr& term) {
      results.push_back({where(counts, term, 0), wide_});
      return std::ssize(results) - 1;
    };
    const auto through = [&](int operand) {
      return slope.contains(operand) ? d_score * substitute(slope.at(operand), 0, scores.scaled)
                                     : Expr(0);
    };
    std::vector<int64_t> places(targets.size(), -1);
    if (targets[0].defined() || targets[1].defined())
      places[0] = places[1] = ask(through(0) * terms.add(problem_.scale));
    if (targets[2].defined()) places[2] = ask(dropped(terms, weight));
    for (int i = kFirstArgument; i < std::ssize(targets); ++i) {
      if (targets[i].defined()) places[i] = ask(through(i - kFirstArgument));
    }
    const std::vector<Tensor> outputs = terms.apply(op_, rows_of(query_, chunk), key, results);
    std::vector<Tensor> found;
    found.reserve(places.size());
    for (const int64_t place : places) found.push_back(place < 0 ? Tensor() : outputs[place]);
    return found;
  }

  /// Adds `termsᵀ @ x` to the first rows of `sum`, in one GEMM for all the heads of a group.
  void accumulate_gemm(const Tensor& terms, const Tensor& x, const Tensor& sum) const {
    const Tensor part = rows_of(sum, 0, terms.shape()[-1]);
    write_gemm(
        gemm_call(op_, matrix_transpose(flatten(terms, 2, 3)), flatten(x.astype(wide_), 2, 3),
                  cached_formula([] { return Expr::operand(0) + Expr::operand(1); }), {part}),
        part);
  }

  void add_terms(const Chunk& chunk, const Tensor& terms, size_t index, const Tensor& sum) const {
    const Argument::Kind kind = problem_.score_mod->arguments[index].kind;
    const Tensor part = part_for(chunk, sum, kind, grid_.shape()[kQueries]);
    Shape shape = part.shape();
    if (kind == Argument::Kind::Diagonals) {
      shape[kQueries] = chunk.queries();
      shape[kKeys] = chunk.keys;
    }
    const Tensor summed = sum_to(join_groups(terms), shape);
    const auto add = [](DType dtype) { return Result{Expr::operand(0) + Expr::operand(1), dtype}; };
    write_map(op_, cached_formula(add, part.dtype()),
              {part, kind == Argument::Kind::Diagonals ? sum_diagonals(summed) : summed}, {part});
  }

  const Problem& problem_;
  const char* op_;
  Grid grid_;
  DType dtype_;
  DType wide_;
  std::optional<ScoreFunction> visibility_;
  Tensor query_;
};

}  // namespace

Tensor log_sum_exp(const char* op, const Tensor& largest, const Tensor& totals) {
  const auto make = [] { return Expr::operand(0) + log(divisor(Expr::operand(1))); };
  return apply_map(op, cached_formula(make), {largest, totals})[0];
}

void composite_forward(const Problem& problem, const AttentionSaved& results) {
  Grid grid = problem.grid();
  check_ranges(grid, problem.masking);
  Composite composite(problem);
  const std::array<Tensor, 2> keys = composite.used_keys();
  for (const Chunk& chunk : composite.chunks()) {
    const Attended part = composite.attend(chunk, keys);
    assign(rows_of(results.output, chunk), join_groups(part.output));
    if (!results.statistics.defined()) continue;
    const Tensor statistics = rows_of(results.statistics, chunk);
    assign(slice(statistics, -1, 0, 1), join_groups(part.largest));
    assign(slice(statistics, -1, 1, 2), join_groups(part.totals));
  }
}

void composite_backward(const Problem& problem, const AttentionSaved& saved, const Upstream& grads,
                        Targets targets) {
  Composite(problem).backward(saved, grads, targets);
}

AttentionResult composite_recorded(const Problem& problem) {
  Composite composite(problem);
  const std::array<Tensor, 2> keys = composite.used_keys();
  std::vector<Tensor> outputs, logs;
  for (const Chunk& chunk : composite.chunks()) {
    const Attended part = composite.attend(chunk, keys);
    outputs.push_back(join_groups(part.output));
    logs.push_back(join_groups(log_sum_exp(problem.op, part.largest, part.totals)));
  }
  return {join(problem.op, outputs, kQueries), squeeze(join(problem.op, logs, kQueries), -1)};
}

}  // namespace tenfuse::attention
