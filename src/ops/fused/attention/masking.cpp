#include "ops/fused/attention/masking.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "ops/array/indexing.hpp"
#include "ops/core/apply_map.hpp"
#include "tenfuse/attention_descriptors.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::attention {
namespace {

/// How many bools are in memory at once.
constexpr int64_t kChunkElements = int64_t{96} << 20;

/// `function` over `chunk`, with false beyond it up to `padded`.
Tensor evaluate_padded(Grid& grid, const ScoreFunction& function, const Chunk& chunk,
                       const Shape& padded) {
  const TensorOptions options{.dtype = DType::Bool, .device = grid.device()};
  const bool fills = padded[kQueries] == chunk.queries() && padded[kKeys] == chunk.keys;
  const Tensor all = fills ? empty(padded, options) : zeros(padded, options);
  write_map(grid.op(), Formula(Result{function.value, DType::Bool}), grid.operands(function, chunk),
            {slice(slice(all, kQueries, 0, chunk.queries()), kKeys, 0, chunk.keys)});
  return all;
}

/// Writes the class of each block of `chunk`, from how many of its positions are visible.
void write_classes(const char* op, const Tensor& counts, const Chunk& chunk, const Tensor& blocks) {
  const Formula& formula = cached_formula([] {
    const auto [count, row, column, queries, keys] = operands<5>();
    const Expr area = minimum(queries - row * kAttentionBlock, kAttentionBlock) *
                      minimum(keys - column * kAttentionBlock, kAttentionBlock);
    const auto code = [](BlockClass each) { return static_cast<int>(each); };
    return Result{where(count == 0, code(BlockClass::Empty),
                        where(count == area, code(BlockClass::Full), code(BlockClass::Partial))),
                  DType::UInt8};
  });
  const int64_t first = chunk.first / kAttentionBlock, rows = counts.shape()[kQueries];
  write_map(op, formula,
            {counts, positions({rows, 1}, counts.device()),
             positions({counts.shape()[kKeys]}, counts.device()), chunk.queries(), chunk.keys},
            {slice(blocks, kQueries, first, first + rows)});
}

}  // namespace

std::optional<ScoreFunction> Masking::visibility() const {
  if (!causal && !kv_start.defined() && !kv_length.defined()) return function;
  ScoreFunction all = function.value_or(ScoreFunction{true});
  const auto or_zero = [&](const Tensor& x) { return x.defined() ? all.tensor(x) : Expr(0); };
  const Expr key = all.coordinate(kKeys), start = or_zero(kv_start);
  if (causal) all.value = all.value & (key - all.coordinate(kQueries) <= or_zero(q_offset));
  if (kv_start.defined()) all.value = all.value & (key >= start);
  if (kv_length.defined()) all.value = all.value & (key - start < all.tensor(kv_length));
  return all;
}

Tensor Masking::seen_by(int64_t groups) const {
  const Shape& shape = seen.shape();
  if (shape[kHeads] == 1 || shape[kHeads] == groups) return seen;
  return max(reshape(seen, {shape[kBatch], groups, -1, shape[kKeys]}), 2, true);
}

void classify(Grid& grid, Masking& masking) {
  if (!masking.function) return;
  // A key may be allowed only to queries from which the causal limit hides it. If all queries are
  // allowed the same keys, the last query's limit covers that.
  const bool by_query = masking.function->natural_shape(grid.shape())[kQueries] > 1;
  const ScoreFunction function = *Masking{.function = masking.function,
                                          .causal = masking.causal && by_query,
                                          .q_offset = masking.q_offset}
                                      .visibility();
  const Shape shape = function.natural_shape(grid.shape());
  const int64_t batch = shape[kBatch], heads = shape[kHeads], keys = shape[kKeys];
  const int64_t rows = std::min<int64_t>(shape[kQueries], kAttentionBlock);
  const int64_t columns = std::min<int64_t>(keys, kAttentionBlock);
  const int64_t across = ceil_div(keys, columns), width = across * columns;
  masking.blocks = empty({batch, heads, ceil_div(shape[kQueries], rows), across},
                         {.dtype = DType::UInt8, .device = grid.device()});
  if (by_query)
    masking.seen = zeros({batch, heads, 1, keys}, {.dtype = DType::Bool, .device = grid.device()});

  for (const Chunk& chunk : chunks_of(shape, kChunkElements, kAttentionBlock)) {
    const int64_t down = ceil_div(chunk.queries(), rows);
    Tensor by_key = evaluate_padded(grid, function, chunk, {batch, heads, down * rows, width});
    if (by_query) {
      by_key = sum(reshape(by_key, {batch, heads, down, rows, width}), 3);
      const auto either = [] { return Expr::operand(0) | (Expr::operand(1) > 0); };
      write_map(grid.op(), cached_formula(either),
                {masking.seen, slice(max(by_key, kQueries, true), kKeys, 0, keys)}, {masking.seen});
    } else {
      masking.seen = slice(by_key, kKeys, 0, keys);
    }
    write_classes(grid.op(), sum(reshape(by_key, {batch, heads, down, across, columns}), 4), chunk,
                  masking.blocks);
  }
}

void check_reads(Grid& grid, const ScoreFunction& is_bad, const Masking& masking) {
  // The device reports a fault of an indexing kernel without the host having to wait.
  constexpr const char* kFault =
      "fused_attention: a captured tensor is indexed out of range at an unmasked position; its "
      "guard reports";
  const std::optional<ScoreFunction> visible = masking.visibility();
  Shape shape = is_bad.natural_shape(grid.shape());
  if (visible) shape = broadcast_shapes(shape, visible->natural_shape(grid.shape()));
  for (const Chunk& chunk : chunks_of(shape, kChunkElements / 2, kAttentionBlock)) {
    Tensor faults = grid.evaluate(is_bad, chunk, DType::Bool);
    if (visible) faults = faults & grid.evaluate(*visible, chunk, DType::Bool);
    check_indices(kFault, max(faults).astype(DType::Int32), 1);
  }
}

void check_ranges(Grid& grid, const Masking& masking) {
  if (!masking.kv_start.defined() && !masking.kv_length.defined()) return;
  ScoreFunction bound;
  const auto or_zero = [&](const Tensor& x) {
    return x.defined() ? bound.tensor(x).astype(DType::Int64) : Expr(0);
  };
  const Expr start = or_zero(masking.kv_start), length = or_zero(masking.kv_length);
  bound.value = where(start < 0, start, where(length < 0, length, start + length));
  check_indices(grid.op(), grid.evaluate(bound, grid.whole(), DType::Int64),
                grid.shape()[kKeys] + 1);
}

}  // namespace tenfuse::attention
