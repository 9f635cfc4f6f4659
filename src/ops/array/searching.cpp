#include "tenfuse/ops/searching.hpp"

#include <bit>

#include "ops/array/axes.hpp"
#include "ops/array/indexing.hpp"
#include "ops/array/searching.hpp"
#include "ops/core/apply_map.hpp"
#include "tenfuse/dtype_info.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/sorting.hpp"
#include "tenfuse/ops/statistics.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

/// One step of a binary search: the count of entries known to come before the value, and the index
/// of the entry to look at next.
Results search_step(SearchSide side) {
  const auto [value, entry, probe, known, next_step, size] = operands<6>();
  const auto is_less = [](const Expr& a, const Expr& b) {
    return (a < b) + isnan(b) * logical_not(isnan(a));
  };
  const Expr count = side == SearchSide::Left ? where(is_less(entry, value), probe + 1, known)
                                              : where(is_less(value, entry), known, probe + 1);
  return {{count}, {minimum(count + next_step, size) - 1}};
}

/// A number keeps a value that the vector's dtype lacks.
Tensor sought(const Tensor& x1, const Operand& x2) {
  if (x2.is_tensor()) return x2.tensor().detach();
  const DType dtype = result_type({x1, x2});
  return full({}, x2.number(),
              {.dtype = is_floating(dtype) ? dtype : DType::Int64, .device = x1.device()});
}

}  // namespace

Tensor argmin(const Tensor& x, std::optional<int64_t> axis, bool keepdims) {
  Reduced("argmin", x, axis ? Axes(*axis) : Axes::all()).check_not_empty("argmin");
  // The lowest integer has no negative.
  const auto reversed = [](DType dtype) {
    const Expr x = Expr::operand(0);
    return is_floating(dtype) ? -x : -1 - x.astype(compute_type(dtype));
  };
  return argmax(apply_map("argmin", cached_formula(reversed, x.dtype()), {x.detach()})[0], axis,
                keepdims);
}

Tensor flat_nonzero(const Tensor& x) {
  const Tensor mask = flatten(x.astype(DType::Bool));
  return topk(mask, count_nonzero(mask).item<int64_t>()).indices;
}

std::vector<Tensor> nonzero(const Tensor& x) {
  check_defined("nonzero", {x});
  if (x.ndim() == 0) fail<InvalidArgument>("nonzero", "the tensor is []; it needs an axis");
  std::vector<Tensor> indices(x.ndim());
  indices[0] = flat_nonzero(x);
  for (int64_t axis = x.ndim() - 1; axis > 0; --axis) {
    indices[axis] = remainder(indices[0], x.shape()[axis]);
    indices[0] = floor_divide(indices[0], x.shape()[axis]);
  }
  return indices;
}

Tensor searchsorted(const Tensor& x1, const Operand& x2, SearchSide side, const Tensor& sorter) {
  constexpr const char* kOp = "searchsorted";
  check_defined(kOp, {x1, x2});
  const TensorOptions options{.dtype = DType::Int64,
                              .device = common_device(kOp, {x1, x2, sorter})};
  if (x1.ndim() != 1) fail<ShapeMismatch>(kOp, "x1 is ", x1.shape(), "; it must have one axis");
  Tensor entries = x1.detach();
  if (sorter.defined()) {
    check_index_dtype(kOp, "sorter", sorter);
    check_same_shape(kOp, "sorter", sorter, x1.shape());
    entries = gather_along(kOp, entries, 0, sorter);
  }
  const Tensor given = sought(x1, x2);
  const Tensor values = flatten(given);
  const int64_t size = entries.size();
  auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size)));
  Tensor count = zeros(values.shape(), options);
  Tensor probe = full(values.shape(), step - 1, options);
  const Formula& formula = cached_formula([](SearchSide side) { return search_step(side); }, side);
  for (; step > 0; step /= 2) {
    const std::vector<Tensor> next = apply_map(
        kOp, formula, {values, gather_along(kOp, entries, 0, probe), probe, count, step / 2, size});
    count = next[0];
    probe = next[1];
  }
  return reshape(count, given.shape());
}

}  // namespace tenfuse
