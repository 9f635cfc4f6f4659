#include "ops/fused/attention/problem.hpp"

#include <algorithm>
#include <cmath>

#include "core/layout.hpp"
#include "core/tensor_state.hpp"
#include "ops/array/random_state.hpp"
#include "ops/core/launch.hpp"
#include "ops/core/probability.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::attention {
namespace {

int64_t heads_of(const Shape& shape) { return shape.size() < 3 ? 1 : shape[-3]; }
int64_t batch_of(const Shape& shape) {
  return shape.size() < 4 ? 1 : shape.range(0, shape.size() - 3).numel();
}

/// An operand with the whole batch, and `heads` heads.
Tensor spread(const Tensor& operand, const Shape& scores, int64_t heads) {
  const Tensor x = with_four_axes(operand, scores);
  const Shape shape = {batch_of(scores), heads, x.shape()[2], x.shape()[3]};
  return x.shape() == shape ? x : broadcast_to(x, shape);
}

}  // namespace

const Formula& Dropout::formula() {
  return cached_formula([] {
    const auto [index, key, first, skipped, chance] = tenfuse::operands<5>();
    return random_uniform(key, first + skipped + index) >= chance;
  });
}

std::vector<Operand> Dropout::operands(const Shape& scores, const Chunk& chunk) const {
  const Tensor index =
      positions({scores[kBatch], scores[kHeads], chunk.queries(), chunk.keys}, seed.device());
  index.state().strides =
      contiguous_strides({scores[kBatch], scores[kHeads], queries, scores[kKeys]});
  return {index, select(seed, 0, 0), select(seed, 0, 1),
          (first_query + chunk.first) * scores[kKeys], chance};
}

Tensor laid_out_like(const Tensor& x, int64_t width) {
  Shape order = {0, 1, 2}, shape = x.shape();
  shape[3] = width;
  // A broadcast operand tells nothing of the order.
  if (std::ranges::none_of(order, [&](int64_t i) { return x.strides()[i] == 0 && shape[i] > 1; }))
    std::ranges::stable_sort(order, std::greater(), [&](int64_t i) { return x.strides()[i]; });
  const Tensor result = empty(shape, {.dtype = x.dtype(), .device = x.device()});
  int64_t stride = std::max<int64_t>(width, 1);
  for (int64_t i = 2; i >= 0; --i) {
    result.state().strides[order[i]] = stride;
    stride *= std::max<int64_t>(shape[order[i]], 1);
  }
  return result;
}

Shape check_operands(const char* op, const Tensor& query, const Tensor& key, const Tensor& value,
                     bool enable_gqa, double dropout_p) {
  check_defined(op, {query, key, value});
  check_floating(op, query);
  check_same_dtype(op, "key", key, query.dtype());
  check_same_dtype(op, "value", value, query.dtype());
  check_probability(op, "dropout_p", dropout_p);
  common_device(op, {query, key, value});
  const auto misfit = [&](const char* rule) {
    fail<ShapeMismatch>(op, "query is ", query.shape(), ", key is ", key.shape(), ", value is ",
                        value.shape(), "; ", rule);
  };
  const int64_t rank = std::min({query.ndim(), key.ndim(), value.ndim()});
  if (rank < 2 || query.shape()[-1] != key.shape()[-1] || key.shape()[-2] != value.shape()[-2]) {
    misfit("they must be [..., L, E], [..., S, E] and [..., S, V]");
  }
  const auto divides = [](int64_t part, int64_t all) {
    return part > 0 ? all % part == 0 : all == 0;
  };
  if (enable_gqa && (rank < 3 || key.shape()[-3] != value.shape()[-3] ||
                     !divides(key.shape()[-3], query.shape()[-3]))) {
    misfit("key and value must have one number of heads (axis -3), which divides that of query");
  }
  Shape scores = query.shape();
  for (Shape other : {key.shape(), value.shape()}) {
    other[-1] = other[-2] = 1;
    if (enable_gqa) other[-3] = 1;
    scores = broadcast_shapes(scores, other, op);
  }
  scores[-1] = key.shape()[-2];
  return scores;
}

Tensor with_four_axes(const Tensor& x, const Shape& scores) {
  if (x.ndim() == 4 && scores.size() == 4) return x;
  Shape shape = x.shape();
  while (shape.size() < std::max<int64_t>(scores.size(), 4)) shape.insert(0, 1);
  if (batch_of(shape) == 1) return reshape(x, shape.range(shape.size() - 4, shape.size()));
  std::copy(scores.begin(), scores.end() - 3, shape.begin());
  return reshape(broadcast_to(x, shape), {batch_of(shape), shape[-3], shape[-2], shape[-1]});
}

Problem make_problem(const char* op, const Tensor& query, const Tensor& key, const Tensor& value,
                     const Shape& scores, std::optional<double> scale, double dropout_p,
                     const Tensor& seed, const Generator& generator) {
  const int64_t key_heads = heads_of(key.shape());
  const int64_t groups = key_heads == 1 ? heads_of(value.shape()) : key_heads;
  const auto width = static_cast<double>(std::max<int64_t>(query.shape()[-1], 1));
  Problem problem{op, spread(query, scores, heads_of(scores)), spread(key, scores, groups),
                  spread(value, scores, groups), scale.value_or(1 / std::sqrt(width))};
  if (dropout_p == 0) return problem;
  if (seed.defined()) {
    check_same_shape(op, "dropout_seed", seed, {2});
    check_same_dtype(op, "dropout_seed", seed, DType::Int64);
    common_device(op, {query, seed});
  }
  problem.dropout = {
      dropout_p, seed.defined() ? seed : take_counters(generator, scores.numel(), query.device()),
      scores[-2]};
  return problem;
}

}  // namespace tenfuse::attention
