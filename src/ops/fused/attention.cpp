// The softmax is taken apart, so that most of it runs in the two products: the first scales and
// masks, and the second divides by the rows' totals. Scores are never rounded to a half.
// Backward gets the weights from the first product again, so only two numbers a row are kept.

#include "tenfuse/ops/attention.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/layout.hpp"
#include "ops/array/random_state.hpp"
#include "ops/core/apply_gemm.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/probability.hpp"
#include "ops/core/sum_to.hpp"
#include "ops/nn/row_shift.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

using autograd::Backward;
using autograd::Gradients;

constexpr const char* kOp = "scaled_dot_product_attention";
constexpr double kMasked = -std::numeric_limits<double>::infinity();

struct Settings {
  double scale;
  double dropout;
  bool causal;
};

/// The softmax is `powers / totals`, with `powers = exp(scores - largest)`. The total of a fully
/// masked query is 0.
struct Weights {
  Tensor powers;
  Tensor totals;
  Tensor largest;
};

Expr divisor(const Expr& total) { return where(total == 0, 1, total); }

Expr power_of(const Expr& score, const Expr& largest) {
  return exp(score - where(largest == kMasked, 0, largest));
}

Result first_epilogue(DType dtype, std::optional<DType> mask_dtype, bool causal, bool to_powers) {
  const auto [acc, scale, mask, row, column, largest] = operands<6>();
  Expr score = acc * scale;
  if (mask_dtype == DType::Bool) {
    score = where(mask, score, kMasked);
  } else if (mask_dtype) {
    score = score + mask;
  }
  if (causal) score = where(column > row, kMasked, score);
  if (!to_powers) return {score, compute_type(dtype)};
  // A fused multiply-add could leave the largest score a rounding error above itself, which for a
  // huge one would overflow.
  return {power_of(minimum(score.astype(compute_type(dtype)), largest), largest), dtype};
}

/// The masked scores, or if their rows' `largest` are given, their powers.
Tensor first_product(const Tensor& query, const Tensor& key, const Tensor& mask, Settings settings,
                     const Tensor& largest = {}) {
  Tensor rows, columns;
  if (settings.causal) {
    const int64_t queries = query.shape()[-2], keys = key.shape()[-2];
    const Tensor places =
        arange(0, std::max(queries, keys), 1, {.dtype = DType::Int32, .device = key.device()});
    rows = expand_dims(slice(places, 0, 0, queries), 1);
    columns = slice(places, 0, 0, keys);
  }
  const Formula& formula =
      cached_formula([](auto... kind) { return first_epilogue(kind...); }, key.dtype(),
                     mask.defined() ? std::optional(mask.dtype()) : std::nullopt, settings.causal,
                     largest.defined());
  return apply_gemm(kOp, query, matrix_transpose(key), formula,
                    {settings.scale, mask, rows, columns, largest})[0];
}

Weights weigh(const Tensor& query, const Tensor& key, const Tensor& mask, Settings settings) {
  const auto make = [](DType dtype) {
    const Expr power = power_of(Expr::operand(0), Expr::operand(1));
    return Results{{power, dtype}, {power, compute_type(dtype), ReduceAxis::Columns}};
  };
  const Tensor scores = first_product(query, key, mask, settings), largest = row_shift(scores);
  const std::vector<Tensor> weights =
      apply_map(kOp, cached_formula(make, key.dtype()), {scores, largest});
  return {weights[0], weights[1], largest};
}

Tensor after_dropout(const Tensor& powers, Settings settings, const Tensor& random) {
  return random.defined() ? dropout_with(kOp, powers, settings.dropout, random) : powers;
}

/// The gradient of the second product, and what the softmax's backward sums over a row of weights,
/// which is also a sum over the much shorter row of the result.
Results through_the_division(DType dtype) {
  const auto [grad, result, total] = operands<3>();
  return {{grad / divisor(total), dtype},
          {grad * result, compute_type(dtype), ReduceAxis::Columns}};
}

/// The gradient of the first product, and of the mask before its sum, from `grad @ valueᵀ`.
Results score_gradients(DType dtype, bool drops, bool of_mask) {
  const auto [acc, power, kept, row_sum, total, scale] = operands<6>();
  const Expr slope =
      (drops ? kept * acc - power * row_sum : power * (acc - row_sum)) * (1 / divisor(total));
  Results results = {{slope * scale, dtype}};
  if (of_mask) results.push_back({slope, compute_type(dtype)});
  return results;
}

Gradients attention_gradients(const Backward& backward, Settings settings) {
  const auto& [grads, saved, wants] = backward;
  const Tensor &query = saved[0], &key = saved[1], &value = saved[2], &mask = saved[3];
  const Tensor &random = saved[4], &result = saved[5];
  // What forward kept is outside the graph, so a recorded backward computes that again too.
  const auto [powers, totals, largest] =
      is_grad_enabled()
          ? weigh(query, key, mask, settings)
          : Weights{first_product(query, key, mask, settings, saved[7]), saved[6], saved[7]};
  const Tensor kept = after_dropout(powers, settings, random);
  const std::vector<Tensor> rows = apply_map(
      kOp, cached_formula([](DType dtype) { return through_the_division(dtype); }, key.dtype()),
      {grads[0], result, totals});

  Gradients gradients(4);
  if (wants[2]) gradients[2] = product_gradients(rows[0], kept, value, false, true)[1];
  // One number added to all of a query's scores changes nothing. Its slopes would sum to noise.
  const bool of_mask = wants[3] && mask.ndim() > 0 && mask.shape()[-1] != 1;
  if (wants[3] && !of_mask) gradients[3] = zeros_like(mask);
  if (!wants[0] && !wants[1] && !of_mask) return gradients;
  const Formula& formula = cached_formula([](auto... kind) { return score_gradients(kind...); },
                                          key.dtype(), random.defined(), of_mask);
  const std::vector<Tensor> slopes = apply_gemm(kOp, grads[0], matrix_transpose(value), formula,
                                                {powers, kept, rows[1], totals, settings.scale});
  const auto [d_query, d_key] =
      product_gradients(slopes[0], query, matrix_transpose(key), wants[0], wants[1]);
  gradients[0] = d_query;
  if (wants[1]) gradients[1] = matrix_transpose(d_key);
  if (of_mask) gradients[3] = sum_to(slopes[1], mask.shape()).astype(mask.dtype());
  return gradients;
}

/// A new tensor with rows of `width`, whose axes lie in memory as those of `query` do. Heads that
/// were split by a view can then be joined by one.
Tensor laid_out_like(const Tensor& query, int64_t width) {
  Shape order = axes_by_stride(query.strides()), shape, inverse = order;
  if (order[-1] != query.ndim() - 1) std::ranges::sort(order);
  for (int64_t i = 0; i < order.size(); ++i) {
    shape.push_back(query.shape()[order[i]]);
    inverse[order[i]] = i;
  }
  shape[-1] = width;
  return permute_dims(empty(shape, {.dtype = query.dtype(), .device = query.device()}), inverse)
      .detach();
}

/// `query` has all the batch axes.
Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
              Settings settings, const Generator& generator) {
  Weights weights;
  Tensor random, result;
  {
    const auto guard = no_grad();
    weights = weigh(query, key, mask, settings);
    if (settings.dropout > 0)
      random = take_counters(generator, weights.powers.size(), key.device());
    const auto divided = [](DType dtype) {
      return Result{Expr::operand(0) / divisor(Expr::operand(1)), dtype};
    };
    result = laid_out_like(query, value.shape()[-1]);
    write_gemm(kOp, after_dropout(weights.powers, settings, random), value,
               cached_formula(divided, key.dtype()), {weights.totals}, result);
  }
  return autograd::record(
      kOp, result, {query, key, value, mask},
      {query, key, value, mask, random, result, weights.totals, weights.largest},
      [settings](const Backward& backward) { return attention_gradients(backward, settings); });
}

void check_operands(const Tensor& query, const Tensor& key, const Tensor& value,
                    const AttentionOptions& options) {
  check_defined(kOp, {query, key, value});
  check_floating(kOp, query);
  check_same_dtype(kOp, "key", key, query.dtype());
  check_same_dtype(kOp, "value", value, query.dtype());
  check_probability(kOp, "dropout_p", options.dropout_p);
  const Tensor& mask = options.attn_mask;
  common_device(kOp, {query, key, value, mask});
  if (mask.defined() && is_integer(mask.dtype())) {
    fail<DTypeMismatch>(kOp, "attn_mask is ", mask.dtype(), "; it must be bool or floating");
  }
  const auto misfit = [&](const char* rule) {
    fail<ShapeMismatch>(kOp, "query is ", query.shape(), ", key is ", key.shape(), ", value is ",
                        value.shape(), "; ", rule);
  };
  const int64_t rank = std::min({query.ndim(), key.ndim(), value.ndim()});
  if (rank < 2 || query.shape()[-1] != key.shape()[-1] || key.shape()[-2] != value.shape()[-2]) {
    misfit("they must be [..., L, E], [..., S, E] and [..., S, V]");
  }
  if (!options.enable_gqa) return;
  const auto divides = [](int64_t part, int64_t all) {
    return part > 0 ? all % part == 0 : all == 0;
  };
  if (rank < 3 || key.shape()[-3] != value.shape()[-3] ||
      !divides(key.shape()[-3], query.shape()[-3])) {
    misfit("key and value must have one number of heads (axis -3), which divides that of query");
  }
}

/// [..., heads, rows, columns] as [..., groups, heads / groups, rows, columns]; one head stays one.
Tensor in_groups(const Tensor& x, int64_t groups) {
  if (!x.defined() || x.ndim() < 3) return x;
  Shape shape = x.shape();
  if (shape[-3] == 1) groups = 1;
  shape[-3] /= groups;
  shape.insert(shape.size() - 3, groups);
  return reshape(x, shape);
}

}  // namespace

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options, const Generator& generator) {
  check_operands(query, key, value, options);
  const bool grouped = options.enable_gqa && key.shape()[-3] != query.shape()[-3];
  Shape shape = query.shape();
  for (Shape other : {key.shape(), value.shape()}) {
    other[-1] = other[-2] = 1;
    if (grouped) other[-3] = 1;
    shape = broadcast_shapes(shape, other, kOp);
  }
  const Tensor queries = shape == query.shape() ? query : broadcast_to(query, shape);
  const Tensor& mask = options.attn_mask;
  const auto width = static_cast<double>(std::max<int64_t>(shape[-1], 1));
  shape[-1] = key.shape()[-2];
  if (mask.defined()) check_broadcasts(kOp, "attn_mask", mask, shape);

  const Settings settings = {options.scale.value_or(1 / std::sqrt(width)), options.dropout_p,
                             options.is_causal};
  if (!grouped) return attend(queries, key, value, mask, settings, generator);
  const int64_t groups = key.shape()[-3];
  shape[-1] = value.shape()[-1];
  return reshape(attend(in_groups(queries, groups), in_groups(key, groups),
                        in_groups(value, groups), in_groups(mask, groups), settings, generator),
                 shape);
}

}  // namespace tenfuse
