#include "tenfuse/ops/embedding.hpp"

#include "autograd/engine.hpp"
#include "ops/array/gather.hpp"
#include "ops/array/indexing.hpp"
#include "ops/core/apply_map.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"
#include "tenfuse/quantized.hpp"

namespace tenfuse {
namespace {

constexpr const char* kEmbedding = "embedding";

/// A list of row numbers, repeated along each row.
Tensor along_rows(const Tensor& list, int64_t width) {
  return broadcast_to(expand_dims(list, 1), {list.size(), width});
}

/// A contiguous half-precision matrix, with each two elements as one int32.
Tensor as_words(const Tensor& x) {
  const int64_t width = x.shape()[1] / 2;
  return {x.storage(), DType::Int32, {x.shape()[0], width}, {width, 1}, x.byte_offset()};
}

/// Adds each of the half-precision `rows` that `counts` to the row of `table` that `list` names; no
/// two of those name the same. `index_add` takes no half precision, so it is given the integers
/// that turn the old bits into the new ones.
void add_to_half_rows(const Tensor& table, const Tensor& list, const Tensor& rows,
                      const Tensor& counts) {
  const int64_t width = table.shape()[1];
  const Tensor old = gather_along(kEmbedding, table, 0, along_rows(list, width));
  const Formula& difference = cached_formula([] {
    const auto [counts, after, before] = operands<3>();
    return where(counts, after - before, 0);
  });
  add_along(kEmbedding, as_words(table), 0, along_rows(list, width / 2),
            apply_map(kEmbedding, difference,
                      {expand_dims(counts, 1), as_words(old + rows), as_words(old)})[0]);
}

/// A table of `count` rows, with each row of `grad` added to the one that `list` names.
Tensor table_gradient(const Tensor& grad, const Tensor& list, int64_t count) {
  const int64_t width = grad.shape()[1];
  const bool is_wide = grad.dtype() == compute_type(grad.dtype());
  // A table that is also the output layer's weight has a whole gradient by now.
  if (Tensor table = is_wide ? autograd::take_gradient_so_far(0, clone) : Tensor();
      table.defined()) {
    add_along(kEmbedding, table, 0, along_rows(list, width), grad);
    return table;
  }
  if (is_wide || grad.size() == 0 || 2 * list.size() > count) {
    return scatter_along(kEmbedding, {}, {count, width}, 0, along_rows(list, width), grad);
  }
  // Half precision adds up in float32. That takes a row for each use, not a whole table: slot 0
  // stays zero, and stands for every row that was not used.
  const Tensor slots = last_writers(kEmbedding, {count}, 0, list);
  const Tensor own_slots = gather_along(kEmbedding, slots, 0, list);
  const Tensor sums = scatter_along(kEmbedding, {}, {list.size() + 1, width}, 0,
                                    along_rows(own_slots, width), grad);
  Tensor table = width % 2 == 0 ? autograd::take_gradient_so_far(0, clone) : Tensor();
  if (!table.defined()) return gather_along(kEmbedding, sums, 0, along_rows(slots, width));
  if (table.byte_offset() % itemsize(DType::Int32) != 0) table = clone(table);
  add_to_half_rows(table, list, slice(sums, 0, 1, {}),
                   own_slots == arange(1, list.size() + 1, 1, {.device = list.device()}));
  return table;
}

}  // namespace

Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<int64_t> padding_idx) {
  check_defined(kEmbedding, {indices, weight});
  check_index_dtype(kEmbedding, "indices", indices);
  common_device(kEmbedding, {indices, weight});
  if (weight.ndim() != 2) {
    fail<ShapeMismatch>(kEmbedding, "weight is ", weight.shape(),
                        "; it must have a row for each index");
  }
  const int64_t count = weight.shape()[0], width = weight.shape()[1];
  if (padding_idx && (*padding_idx < -count || *padding_idx >= count)) {
    fail<InvalidArgument>(kEmbedding, "padding_idx is ", *padding_idx, ", and weight has ", count,
                          " rows");
  }
  if (padding_idx && *padding_idx < 0) *padding_idx += count;
  if (width == 0) check_indices(kEmbedding, indices, count);
  const Tensor list = reshape(indices, {indices.size()});
  Shape shape = indices.shape();
  shape.push_back(width);
  if (is_quantized(weight))
    return reshape(dequantized_rows(kEmbedding, weight, expand_dims(list, 1)), shape);
  const Tensor rows = autograd::record(
      kEmbedding, gather_along(kEmbedding, weight.detach(), 0, along_rows(list, width)), {weight},
      {list}, [count, padding_idx](const autograd::Backward& backward) {
        const Tensor& used = backward.saved[0];
        Tensor grad = backward.grad();
        if (padding_idx) grad = where(expand_dims(used, 1) == *padding_idx, 0, grad);
        return autograd::Gradients{table_gradient(grad, used, count)};
      });
  return reshape(rows, shape);
}

}  // namespace tenfuse
