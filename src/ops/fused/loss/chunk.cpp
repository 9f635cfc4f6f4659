#include "ops/fused/loss/chunk.hpp"

#include <algorithm>
#include <limits>

#include "backend/dispatch.hpp"
#include "core/arithmetic.hpp"
#include "expr/program_data.hpp"
#include "ops/array/indexing.hpp"
#include "ops/core/apply_map.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/sorting.hpp"
#include "tenfuse/ops/statistics.hpp"
#include "tenfuse/ops/views.hpp"
#include "tenfuse/quantized.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::loss {
namespace {

constexpr int64_t kGranule = GemmDesc::kLiveGranule;
/// Rows of a matrix are fastest if they start on a cache line and end on a vector.
constexpr int64_t kLineBytes = 128;
constexpr int64_t kVectorClasses = 8;

/// The largest sum of powers that leaves room, in float32's range, for the gradients' GEMMs and for
/// `x` over that sum. It is passed at a loss of 55.
constexpr double kLargestTotal = 0x1p80;
/// What float16 gradients of the accumulator are scaled to: a slope of 64 still fits, and so does a
/// probability of 1e-10.
constexpr double kFloat16Scale = 1024;

Tensor map_one(const Formula& formula, Operands operands) {
  return apply_map(kOp, formula, operands)[0];
}

Tensor rows_at(const Tensor& matrix, const Tensor& index) {
  if (is_quantized(matrix)) return dequantized_rows(kOp, matrix, index);
  return gather_along(kOp, matrix, 0, broadcast_to(index, {index.size(), matrix.shape()[1]}));
}

Operand at_classes(const Tensor& per_class, const Tensor& classes, double absent) {
  return per_class.defined() ? Operand(rows_at(expand_dims(per_class, 1), classes)) : absent;
}

View view_of(const Tensor& live) {
  return live.defined() ? View{live.storage().get(), live.byte_offset(), live.dtype()} : View{};
}

/// `operands` begins with a place for the accumulator.
void run_live_gemm(const Formula& formula, const Tensor& a, const Tensor& b, Operands operands,
                   std::span<const Tensor> outputs, const Tensor& live_m,
                   const Tensor& live_k = {}) {
  const Program& program = program_for(formula, operands, a.dtype());
  const Shape shape = {a.shape()[0], b.shape()[1]};
  if (accumulator_of(program) == nullptr || shape.numel() == 0)
    return launch_map(kOp, program, shape, operands, outputs);
  const GemmArguments arguments(kOp, program, a, b, shape, operands, outputs);
  GemmDesc desc = arguments.desc({.allow_tf32 = get_allow_tf32()});
  desc.live_m = view_of(live_m);
  desc.live_k = view_of(live_k);
  dispatch(desc);
}

}  // namespace

int64_t rows_per_chunk(const Problem& problem, bool sums_weight_gradient) {
  constexpr int64_t kScratchBytes = 950'000'000;
  // Beyond this the GEMMs gain nothing.
  constexpr int64_t kMostRows = 16384;
  if (problem.settings.chunk_rows > 0) return std::min(problem.settings.chunk_rows, kMostRows);
  const int64_t bytes = itemsize(problem.dtype());
  // The weight's own gradient does not exist until the last chunk is done.
  const int64_t room = kScratchBytes + (sums_weight_gradient ? problem.weight.size() * bytes : 0);
  // The matrix, its tiles' partial sums, and the copies of `x`.
  const int64_t row_bytes =
      problem.classes() * bytes * 17 / 16 + problem.width() * (4 * bytes + 8) + kLineBytes;
  int64_t most = std::clamp<int64_t>(room / row_bytes, 1, kMostRows);
  const int64_t unit = most >= kGranule ? kGranule : 1;
  most = most / unit * unit;
  const int64_t rows = std::max<int64_t>(problem.rows(), 1);
  return round_up(ceil_div(rows, ceil_div(rows, most)), unit);
}

Chunk::Chunk(const Problem& problem, int64_t first, int64_t most_rows)
    : problem_(problem),
      formulas_(problem.formulas()),
      first_(first),
      most_rows_(std::min(most_rows, problem.rows())),
      rows_(std::min(most_rows, problem.rows() - first)) {
  const Tensor target = part_of(expand_dims(problem.target, 1));
  const Formula& counts = cached_formula([] {
    return Result{Expr::operand(0) != Expr::operand(1), DType::Int64};
  });
  const Tensor is_counted = map_one(counts, {target, problem.settings.ignore_index});
  const Tensor rank = cumulative_sum(is_counted, 0);
  const Tensor count = slice(rank, 0, -1, {});
  order_ = argsort(is_counted, 0, true);

  const Formula& placement = cached_formula([] {
    const auto [row, live, is_counted, rank, all, target, classes] = operands<7>();
    const Expr granules = floor_divide(live + (kGranule - 1), kGranule);
    // Rows that are not live add zeros to many classes, since adding them to one would be serial.
    const Expr own = where(row < live, target, remainder(row, classes));
    return Results{{where(is_counted != 0, rank - 1, all)},
                   {row < live},
                   {own},
                   {own, DType::Int32},
                   {minimum(maximum(granules, 1) * kGranule, all), DType::Int32}};
  });
  const std::vector<Tensor> placed =
      apply_map(kOp, placement,
                {positions({rows_, 1}, target.device()), count, is_counted, rank, rows_,
                 rows_at(target, order_), problem.classes()});
  position_ = placed[0];
  is_live_ = placed[1];
  // This checks the targets, before they are narrowed.
  target_weights_ = rows_at(problem.weight, placed[2]);
  classes_ = placed[3];
  live_rows_ = placed[4];

  const auto with_dot = [](DType dtype) {
    const auto [x, weight, is_live] = operands<3>();
    const Expr own = where(is_live, x, 0);
    return Results{{own, dtype}, {own * weight, compute_type(dtype), ReduceAxis::Columns}};
  };
  const std::vector<Tensor> dot = apply_map(kOp, cached_formula(with_dot, problem.dtype()),
                                            {sorted(problem.x), target_weights_, is_live_});
  x_ = dot[0];
  const std::vector<Tensor> logit = apply_map(
      kOp, formulas_.logit, problem.with_logit(dot[1], {at_classes(problem.bias, classes_, 0)}));
  picked_ = logit[0];
  slope_ = logit[1];
  columns_ = positions({problem.classes()}, target.device()).astype(DType::Int32);
}

Tensor Chunk::part_of(const Tensor& whole) const { return slice(whole, 0, first_, first_ + rows_); }

Tensor Chunk::sorted(const Tensor& whole) const { return rows_at(part_of(whole), order_); }

Tensor Chunk::room_to_unsort(int64_t columns, DType dtype) const {
  Tensor room = empty({rows_ + 1, columns}, problem_.of(dtype));
  assign(slice(room, 0, rows_, {}), 0);
  return room;
}

void Chunk::unsort(const Tensor& room, const Tensor& whole) const {
  const Tensor part = part_of(whole);
  if (part.size() == 0) return;
  dispatch(IndexSelectDesc{kOp, AxisView(room, 0),
                           AxisView(broadcast_to(position_, part.shape()), 0), AxisView(part, 0)});
}

Tensor Chunk::empty_matrix() const {
  const int64_t pitch = round_up(problem_.classes(), kLineBytes / itemsize(problem_.dtype()));
  const Tensor room = empty({most_rows_, pitch}, problem_.of(problem_.dtype()));
  return slice(slice(room, 0, 0, rows_), 1, 0, problem_.classes());
}

std::vector<Tensor> Chunk::run_on_logits(const Formula& formula, bool takes_class_weight,
                                         Operands per_row, const Tensor& matrix,
                                         const Tensor& live) const {
  const auto run = [&](int64_t first, int64_t last) {
    const auto cut = [&](const Tensor& per_class, double absent) {
      return per_class.defined() ? Operand(slice(per_class, 0, first, last)) : absent;
    };
    std::vector<Operand> listed = {cut(problem_.bias, 0), cut(columns_, 0), classes_};
    if (takes_class_weight) listed.push_back(cut(problem_.class_weight, 1));
    listed.insert(listed.end(), per_row.begin(), per_row.end());
    std::vector<Tensor> outputs;
    for (const Result& result : formula.results()) {
      outputs.push_back(result.axis == ReduceAxis::None
                            ? slice(matrix, 1, first, last)
                            : empty({rows_, 1}, problem_.of(problem_.wide())));
    }
    run_live_gemm(formula, x_, matrix_transpose(slice(problem_.weight, 0, first, last)),
                  problem_.with_logit(Tensor(), listed), outputs, live);
    return outputs;
  };
  // The last few of an odd number of classes would slow the stores of all, so they go apart.
  const int64_t classes = problem_.classes();
  const int64_t whole = classes / kVectorClasses * kVectorClasses;
  const bool is_cut = matrix.defined() && whole > 0 && whole < classes;
  std::vector<Tensor> outputs = run(0, is_cut ? whole : classes);
  if (is_cut) {
    const std::vector<Tensor> rest = run(whole, classes);
    for (size_t i = 1; i < outputs.size(); ++i) outputs[i] = outputs[i] + rest[i];
  }
  if (matrix.defined()) outputs.erase(outputs.begin());
  return outputs;
}

RowOperands Chunk::row_operands(const Operand& shift, const Operand& total) const {
  const Settings& settings = problem_.settings;
  return {.is_live = is_live_,
          .picked = picked_,
          .slope = slope_,
          .weight = at_classes(problem_.class_weight, classes_, 1),
          .shift = shift,
          .total = total,
          .spread = 0.0,
          .total_weight = problem_.smooths() ? problem_.total_weight() : 0.0,
          .own_share = 1 - settings.smoothing,
          .even_share = settings.smoothing / static_cast<double>(problem_.classes()),
          .z_loss = settings.z_loss,
          .grad = 1.0};
}

RowKey Chunk::row_key() const {
  return {problem_.wide(), problem_.smooths(), problem_.settings.z_loss != 0};
}

RowFactors Chunk::factors_for(RowOperands row, const Operand& grad) const {
  row.grad = grad;
  const std::vector<Tensor> all = apply_map(kOp, row_factors(row_key()), row.list());
  return {all[0], all[1], all[2], all[3], all[4]};
}

void Chunk::write_terms(const RowOperands& row, const Totals& totals) const {
  const Tensor room = room_to_unsort(2, problem_.wide());
  const Tensor terms = slice(room, 1, 0, 1), others = slice(room, 1, 1, 2);
  write_map(kOp, row_terms(row_key()), row.list(),
            {slice(terms, 0, 0, rows_), slice(others, 0, 0, rows_)});
  unsort(terms, totals.terms);
  unsort(others, totals.others);
}

void Chunk::evaluate(const Totals& totals) const {
  const std::vector<Tensor> sums = run_on_logits(formulas_.statistics, true, {}, {}, live_rows_);
  RowOperands row = row_operands(sums[0], 1.0);
  if (problem_.smooths()) row.spread = sums[1];
  write_terms(row, totals);
}

// With one shift for a whole row, the softmax's divisor is a factor of that row, and moves out of
// both gradients' GEMMs. The target's logit is such a shift, and is known before the GEMM. Only
// where the loss is huge do the powers overflow; the GEMM then runs again, and otherwise finds that
// it has no live row.
void Chunk::evaluate_and_differentiate(const Operand& grad, const Totals& totals) const {
  const Tensor matrix = empty_matrix();
  const Tensor guess = where(is_live_, picked_, kInfinity);
  const Tensor first_total = run_on_logits(formulas_.powers, false, {guess}, matrix, live_rows_)[0];

  const Formula& overflows = cached_formula([] {
    const auto [total, is_live, live_rows] = operands<3>();
    const Expr has_overflowed = where(total <= kLargestTotal, false, is_live);
    return Results{
        {has_overflowed},
        {where(has_overflowed, live_rows, 0), DType::Int32, ReduceAxis::Rows, ReduceOp::Max}};
  });
  const std::vector<Tensor> found = apply_map(kOp, overflows, {first_total, is_live_, live_rows_});
  const Tensor &has_overflowed = found[0], &rows_again = found[1];
  const Tensor shift = where(
      has_overflowed, run_on_logits(formulas_.statistics, true, {}, {}, rows_again)[0], guess);
  const Tensor total =
      where(has_overflowed, run_on_logits(formulas_.powers, false, {shift}, matrix, rows_again)[0],
            first_total);

  const RowOperands row = row_operands(shift, total);
  write_terms(row, totals);
  const RowFactors factors = factors_for(row, grad);
  add_gradients(matrix, factors.power, factors.of_target, totals.gradients);
}

void Chunk::differentiate(const Tensor& others, const Tensor& grad, const Totals& totals) const {
  RowFactors factors = factors_for(row_operands(sorted(others), 1.0), sorted(grad));
  Operand scale = 1.0;
  if (problem_.dtype() == DType::Float16) {
    const Formula& largest = cached_formula([] {
      const auto [softmax, even, total_weight] = operands<3>();
      const Expr size = (abs(softmax) + abs(even * total_weight)) / kFloat16Scale;
      const double smallest = std::numeric_limits<float>::min();
      return Result{where(isfinite(size), maximum(size, smallest), smallest),
                    {},
                    ReduceAxis::Rows,
                    ReduceOp::Max};
    });
    scale = reshape(map_one(largest, {factors.softmax, factors.even, problem_.total_weight()}), {});
    factors.softmax = factors.softmax / scale.tensor();
    factors.even = factors.even / scale.tensor();
  }
  const Tensor matrix = empty_matrix();
  run_on_logits(formulas_.gradient, true, {factors.lse, factors.softmax, factors.even}, matrix,
                live_rows_);
  add_gradients(matrix, scale, factors.of_target, totals.gradients);
}

void Chunk::add_gradients(const Tensor& matrix, const Operand& factor, const Tensor& of_target,
                          const Gradients& gradients) const {
  if (gradients[0].defined()) {
    const auto with_target = [](DType dtype) {
      const auto [acc, factor, of_target, target_weight] = operands<4>();
      return Result{acc * factor + of_target * target_weight, dtype};
    };
    const Tensor room = room_to_unsort(problem_.width(), problem_.dtype());
    run_live_gemm(cached_formula(with_target, problem_.dtype()), matrix, problem_.weight,
                  {Tensor(), factor, of_target, target_weights_},
                  std::array{slice(room, 0, 0, rows_)}, live_rows_);
    unsort(room, gradients[0]);
  }
  if (gradients[1].defined()) add_weight_gradient(matrix, factor, of_target, gradients[1]);
  if (gradients[2].defined()) add_bias_gradient(matrix, factor, of_target, gradients[2]);
}

void Chunk::add_weight_gradient(const Tensor& matrix, const Operand& factor,
                                const Tensor& of_target, const Tensor& total) const {
  // A factor for each row lies along k, so it goes into `x`; one for all can wait for the epilogue.
  const bool is_per_row = factor.is_tensor() && factor.tensor().ndim() > 0;
  const auto scaled = [](DType dtype, bool both) {
    const auto [x, of_target, factor] = operands<3>();
    Results results = {{x * of_target, compute_type(dtype)}};
    if (both) results.push_back({x * factor, dtype});
    return results;
  };
  const std::vector<Tensor> rows =
      apply_map(kOp, cached_formula(scaled, problem_.dtype(), is_per_row), {x_, of_target, factor});
  const auto running_sum = [](DType dtype, bool scales, bool adds) {
    const auto [acc, factor, so_far] = operands<3>();
    const Expr term = scales ? acc * factor : acc;
    return Result{adds ? term + so_far : term, dtype};
  };
  run_live_gemm(cached_formula(running_sum, total.dtype(), !is_per_row, first_ > 0),
                matrix_transpose(matrix), is_per_row ? rows[1] : x_, {Tensor(), factor, total},
                {&total, 1}, {}, live_rows_);
  add_along(kOp, total, 0, broadcast_to(classes_, x_.shape()), rows[0]);
}

void Chunk::add_bias_gradient(const Tensor& matrix, const Operand& factor, const Tensor& of_target,
                              const Tensor& total) const {
  const auto column_sums = [](DType dtype) {
    const auto [term, factor, is_live] = operands<3>();
    return Result{where(is_live, term * factor, 0), dtype, ReduceAxis::Rows};
  };
  const Tensor sums =
      map_one(cached_formula(column_sums, total.dtype()), {matrix, factor, is_live_});
  assign(total, first_ > 0 ? total + sums : sums);
  add_along(kOp, expand_dims(total, 1), 0, classes_, of_target);
}

}  // namespace tenfuse::loss
