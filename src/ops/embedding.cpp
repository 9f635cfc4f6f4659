#include "tenfuse/ops/embedding.hpp"

#include "ops/gather.hpp"
#include "ops/pointwise.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

constexpr const char* kOp = "embedding";

/// `rows` again, with no gradient for those whose entry in the column `indices` is `padding`.
Tensor without_padding_gradient(const Tensor& rows, const Tensor& indices, int64_t padding) {
  return autograd::record(
      kOp, rows.detach(), {rows}, {indices}, [padding](const autograd::Backward& backward) {
        return autograd::Gradients{where(backward.saved[0] == padding, 0, backward.grad())};
      });
}

}  // namespace

Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<int64_t> padding_idx) {
  check_defined(kOp, {indices, weight});
  check_index_dtype(kOp, "indices", indices);
  common_device(kOp, {indices, weight});
  if (weight.ndim() != 2) {
    fail<ShapeMismatch>(kOp, "weight is ", weight.shape(), "; it must have a row for each index");
  }
  const int64_t count = weight.shape()[0], width = weight.shape()[1];
  if (padding_idx && (*padding_idx < -count || *padding_idx >= count)) {
    fail<InvalidArgument>(kOp, "padding_idx is ", *padding_idx, ", and weight has ", count,
                          " rows");
  }
  const Tensor column = reshape(indices, {indices.size(), 1});
  Tensor rows = gather_along(kOp, weight, 0, broadcast_to(column, {indices.size(), width}));
  if (padding_idx) rows = without_padding_gradient(rows, column, (*padding_idx + count) % count);
  Shape shape = indices.shape();
  shape.push_back(width);
  return reshape(rows, shape);
}

}  // namespace tenfuse
