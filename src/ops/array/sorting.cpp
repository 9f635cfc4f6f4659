#include "tenfuse/ops/sorting.hpp"

#include <algorithm>

#include "backend/dispatch.hpp"
#include "ops/array/axes.hpp"
#include "ops/array/indexing.hpp"
#include "ops/core/launch.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

int64_t sorted_axis(const char* op, const Tensor& x, int64_t axis) {
  check_defined(op, {x});
  return resolve_axis(op, axis, std::max<int64_t>(x.ndim(), 1));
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
  if (x.ndim() == 0) return reshape(argsort(reshape(x, {1})), {});
  return first_in_order(x, axis, x.shape()[axis], descending);
}

Tensor sort(const Tensor& x, int64_t axis, bool descending) {
  axis = sorted_axis("sort", x, axis);
  if (x.ndim() == 0) return clone(x);
  return gather_along("sort", x, axis, first_in_order(x, axis, x.shape()[axis], descending));
}

TopK topk(const Tensor& x, int64_t k, int64_t axis, bool largest) {
  axis = sorted_axis("topk", x, axis);
  if (x.ndim() == 0) return k == 1 ? TopK{clone(x), argsort(x)} : topk(reshape(x, {1}), k);
  if (k < 0 || k > x.shape()[axis]) {
    fail<InvalidArgument>("topk", "k is ", k, "; along axis ", axis, " of ", x.shape(),
                          " it must be from 0 to ", x.shape()[axis]);
  }
  const Tensor indices = first_in_order(x, axis, k, largest);
  return {gather_along("topk", x, axis, indices), indices};
}

}  // namespace tenfuse
