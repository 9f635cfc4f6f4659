#include "tenfuse/ops/sorting.hpp"

#include "backend/dispatch.hpp"
#include "ops/array/axes.hpp"
#include "ops/array/indexing.hpp"
#include "ops/core/launch.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse {
namespace {

int64_t sorted_axis(const char* op, const Tensor& x, int64_t axis) {
  check_defined(op, {x});
  return resolve_axis(op, axis, x.ndim());
}

/// The first `count` of the indices that sort `x`.
Tensor first_in_order(const Tensor& x, int64_t axis, int64_t count, bool descending) {
  const Tensor indices =
      empty(with_size(x.shape(), axis, count), {.dtype = DType::Int64, .device = x.device()});
  if (indices.size() > 0) {
    dispatch(ArgsortDesc{AxisView(x.detach().astype(compute_type(x.dtype())), axis),
                         AxisView(indices, axis), descending});
  }
  return indices;
}

}  // namespace

Tensor argsort(const Tensor& x, int64_t axis, bool descending) {
  axis = sorted_axis("argsort", x, axis);
  return first_in_order(x, axis, x.shape()[axis], descending);
}

Tensor sort(const Tensor& x, int64_t axis, bool descending) {
  axis = sorted_axis("sort", x, axis);
  return gather_along("sort", x, axis, first_in_order(x, axis, x.shape()[axis], descending));
}

TopK topk(const Tensor& x, int64_t k, int64_t axis, bool largest) {
  axis = sorted_axis("topk", x, axis);
  if (k < 0 || k > x.shape()[axis]) {
    fail<InvalidArgument>("topk", "k is ", k, "; along axis ", axis, " of ", x.shape(),
                          " it must be from 0 to ", x.shape()[axis]);
  }
  const Tensor indices = first_in_order(x, axis, k, largest);
  return {gather_along("topk", x, axis, indices), indices};
}

}  // namespace tenfuse
