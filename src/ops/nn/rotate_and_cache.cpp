#include <algorithm>

#include "autograd/tape.hpp"
#include "backend/dispatch.hpp"
#include "ops/array/indexing.hpp"
#include "ops/core/copy.hpp"
#include "ops/core/program_views.hpp"
#include "ops/nn/rotary.hpp"
#include "tenfuse/decoding_descriptors.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/subscript.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

constexpr const char* kRotateAndCache = "rotate_and_cache";

void check_heads(const char* name, const Tensor& x, const Tensor& query) {
  check_floating(kRotateAndCache, x);
  common_device(kRotateAndCache, {query, x});
  check_same_dtype(kRotateAndCache, name, x, query.dtype());
  if (x.ndim() == 4) return;
  fail<ShapeMismatch>(kRotateAndCache, name, " is ", x.shape(),
                      "; it must be [batch, heads, rows, width]");
}

void check_cache(const char* name, const Tensor& cache, const Tensor& added, int64_t capacity) {
  Shape shape = added.shape();
  shape[2] = capacity;
  check_same_shape(kRotateAndCache, name, cache, shape);
  check_assignable(cache, added);
}

void check_start(const Operand& start, const Tensor& key, int64_t capacity) {
  check_defined(kRotateAndCache, {start});
  const int64_t rows = key.shape()[2];
  const DType dtype = start.is_tensor() ? start.tensor().dtype() : start.number().dtype();
  if (!is_integer(dtype))
    fail<DTypeMismatch>(kRotateAndCache, "start is ", dtype, "; it must be an integer");
  const int64_t first = start.is_tensor() ? 0 : start.number().to_int64();
  if (first < 0 || first > capacity - rows) {
    fail<IndexOutOfRange>(kRotateAndCache, rows, " rows from ", first, " do not fit a cache of ",
                          capacity);
  }
  if (!start.is_tensor()) return;
  common_device(kRotateAndCache, {key, start});
  check_broadcasts(kRotateAndCache, "start", start.tensor(), {key.shape()[0]});
}

void store_rows(const Tensor& cache, const Tensor& added, const Operand& start) {
  const int64_t batch = added.shape()[0], rows = added.shape()[2];
  if (!start.is_tensor()) {
    const auto first = start.number().to_int64();
    return assign(slice(cache, 2, first, first + rows), added);
  }
  const auto counting = [&](int64_t count) {
    return arange(0, count, 1, {.dtype = DType::Int64, .device = cache.device()});
  };
  const int64_t capacity = cache.shape()[2];
  const Tensor slots = reshape(start.tensor(), {start.tensor().size(), 1}) + counting(rows);
  // This refuses a negative slot, which indexing would count from the end.
  gather_along(kRotateAndCache, broadcast_to(counting(1), {slots.shape()[0], capacity}), 1, slots);
  assign_subscript(
      cache, {reshape(counting(batch), {batch, 1}), Slice{}, where(slots < 0, capacity, slots)},
      transpose(added, 1, 2));
}

}  // namespace

Tensor rotate_and_cache(const Tensor& query, const Tensor& key, const Tensor& value,
                        const Tensor& cos, const Tensor& sin, const Tensor& keys,
                        const Tensor& values, const Operand& start, const RotaryOptions& options) {
  check_heads("query", query, query);
  check_heads("key", key, query);
  check_heads("value", value, query);
  check_heads("keys", keys, query);
  check_heads("values", values, query);
  const int64_t batch = query.shape()[0], heads = key.shape()[1], rows = query.shape()[2];
  const int64_t width = query.shape()[3], capacity = keys.shape()[2];
  check_same_shape(kRotateAndCache, "key", key, {batch, heads, rows, width});
  check_same_shape(kRotateAndCache, "value", value, {batch, heads, rows, value.shape()[3]});
  check_cache("keys", keys, key, capacity);
  check_cache("values", values, value, capacity);
  const int64_t features = turning_features(kRotateAndCache, "query", query, cos, sin, options);
  const Shape angles = {batch, 1, rows, features / 2};
  check_broadcasts(kRotateAndCache, "cos", cos, angles);
  check_start(start, key, capacity);

  const auto needs_care = [&](const Tensor& x) {
    return x.size() == 0 || x.storage() == keys.storage() || x.storage() == values.storage();
  };
  if (!backend_for(query.device()).has_rotate_and_cache() ||
      autograd::any_tracked({query, cos, sin}) ||
      std::ranges::any_of(std::array{query, key, value, cos, sin}, needs_care)) {
    const Tensor turned_key = rotary_embedding(key, cos, sin, options);
    const Tensor turned_query = rotary_embedding(query, cos, sin, options);
    store_rows(values, value, start);
    store_rows(keys, turned_key, start);
    return turned_query;
  }

  const Tensor output = transpose(
      empty({batch, rows, query.shape()[1], width}, {query.dtype(), query.device()}), 1, 2);
  const Tensor starts = start.is_tensor() ? start.tensor().astype(DType::Int64) : Tensor();
  dispatch(
      RotateAndCacheDesc{.op = kRotateAndCache,
                         .program = program_for(turning(query.dtype()), {query, query, cos, sin}),
                         .query = whole_view(query),
                         .key = whole_view(key),
                         .value = whole_view(value),
                         .cos = broadcast_view(cos, angles),
                         .sin = broadcast_view(sin, angles),
                         .interleaved = options.interleaved,
                         .starts = starts.defined() ? broadcast_view(starts, {batch}) : View{},
                         .common_start = starts.defined() ? 0 : start.number().to_int64(),
                         .output = whole_view(output),
                         .keys = whole_view(keys),
                         .values = whole_view(values)});
  keys.storage()->mark_written();
  values.storage()->mark_written();
  return output.detach();
}

}  // namespace tenfuse
