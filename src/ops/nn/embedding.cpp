#include "tenfuse/ops/embedding.hpp"

#include "autograd/engine.hpp"
#include "ops/array/gather.hpp"
#include "ops/array/indexing.hpp"
#include "ops/core/apply_map.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

constexpr const char* kEmbedding = "embedding";

/// A list of row numbers, repeated along each row.
Tensor along_rows(const Tensor& list, int64_t width) {
  return broadcast_to(expand_dims(list, 1), {list.size(), width});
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
  const Tensor sums =
      scatter_along(kEmbedding, {}, {list.size() + 1, width}, 0,
                    along_rows(gather_along(kEmbedding, slots, 0, list), width), grad);
  return gather_along(kEmbedding, sums, 0, along_rows(slots, width));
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
  const Tensor rows = autograd::record(
      kEmbedding, gather_along(kEmbedding, weight.detach(), 0, along_rows(list, width)), {weight},
      {list}, [count, padding_idx](const autograd::Backward& backward) {
        const Tensor& used = backward.saved[0];
        Tensor grad = backward.grad();
        if (padding_idx) grad = where(expand_dims(used, 1) == *padding_idx, 0, grad);
        return autograd::Gradients{table_gradient(grad, used, count)};
      });
  Shape shape = indices.shape();
  shape.push_back(width);
  return reshape(rows, shape);
}

}  // namespace tenfuse
