#include "tenfuse/ops/searching.hpp"

#include <bit>
#include <cmath>

#include "core/arithmetic.hpp"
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

/// With fewer probes for each value, the steps of a binary search are cheaper.
constexpr int64_t kFewestProbes = 8;

/// The count of entries known to come before the value, after a look at the one at `probe`.
Expr count_after(const Expr& value, const Expr& entry, const Expr& probe, const Expr& known,
                 SearchSide side) {
  const auto is_less = [](const Expr& a, const Expr& b) {
    return (a < b) + isnan(b) * logical_not(isnan(a));
  };
  return side == SearchSide::Left ? where(is_less(entry, value), probe + 1, known)
                                  : where(is_less(value, entry), known, probe + 1);
}

Tensor binary_search(const char* op, const Tensor& entries, const Tensor& values, SearchSide side) {
  const auto make = [](SearchSide side) {
    const auto [value, entry, probe, known, next_step, size] = operands<6>();
    const Expr count = count_after(value, entry, probe, known, side);
    return Results{{count}, {minimum(count + next_step, size) - 1}};
  };
  const TensorOptions options{.dtype = DType::Int64, .device = values.device()};
  const int64_t size = entries.shape()[1];
  auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size)));
  Tensor count = zeros(values.shape(), options);
  Tensor probe = full(values.shape(), step - 1, options);
  for (; step > 0; step /= 2) {
    const std::vector<Tensor> next =
        apply_map(op, cached_formula(make, side),
                  {values, gather_along(op, entries, 1, probe), probe, count, step / 2, size});
    count = next[0];
    probe = next[1];
  }
  return count;
}

/// The place of a value's probe number `which`, where they lie `step` apart.
Expr probe_place() {
  const auto [known, which, step, size] = operands<4>();
  return minimum(known + (which + 1) * step, size) - 1;
}

/// Each step looks at `probes` entries for each value, so few values take few launches.
Tensor wide_search(const char* op, const Tensor& entries, const Tensor& values, SearchSide side,
                   int64_t probes) {
  const auto make = [](SearchSide side) {
    const Expr count =
        count_after(Expr::operand(4), Expr::operand(5), probe_place(), Expr::operand(0), side);
    return Result{count, DType::Int64, ReduceAxis::Columns, ReduceOp::Max};
  };
  const int64_t size = entries.shape()[1];
  int64_t step = 1;
  while (step <= size / probes) step *= probes;
  const Tensor sought = expand_dims(values, 2);
  const auto narrow_down = [&](const Operand& known, const Tensor& seen) {
    return apply_map(
        op, cached_formula(make, side),
        {known, positions({seen.shape()[2]}, seen.device()), step, size, sought, seen})[0];
  };
  Tensor known = narrow_down(0, expand_dims(slice(entries, 1, step - 1, {}, step), 1));
  while (step > 1) {
    step /= probes;
    const Tensor places = apply_map(op, cached_formula([] { return probe_place(); }),
                                    {known, positions({probes}, known.device()), step, size})[0];
    const Tensor seen = gather_along(op, entries, 1, reshape(places, {places.shape()[0], -1}));
    known = narrow_down(known, reshape(seen, places.shape()));
  }
  return squeeze(known, 2);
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

Tensor search_rows(const char* op, const Tensor& entries, const Tensor& values, SearchSide side) {
  // The elements that a kernel takes in about the time of a launch.
  const int64_t free_elements = values.device().is_cpu() ? 1 << 10 : 1 << 20;
  if (entries.size() == 0 || values.size() == 0 || free_elements / values.size() < kFewestProbes)
    return binary_search(op, entries, values, side);
  // As few probes as need no further step.
  const auto outcomes = static_cast<double>(entries.shape()[1] + 1);
  const int64_t most_probes = free_elements / values.size();
  const double steps = std::ceil(std::log(outcomes) / std::log(static_cast<double>(most_probes)));
  const auto probes = static_cast<int64_t>(std::ceil(std::pow(outcomes, 1 / steps)));
  return wide_search(op, entries, values, side, round_up(probes, kFewestProbes));
}

Tensor searchsorted(const Tensor& x1, const Operand& x2, SearchSide side, const Tensor& sorter) {
  constexpr const char* kOp = "searchsorted";
  check_defined(kOp, {x1, x2});
  common_device(kOp, {x1, x2, sorter});
  if (x1.ndim() != 1) fail<ShapeMismatch>(kOp, "x1 is ", x1.shape(), "; it must have one axis");
  Tensor entries = x1.detach();
  if (sorter.defined()) {
    check_index_dtype(kOp, "sorter", sorter);
    check_same_shape(kOp, "sorter", sorter, x1.shape());
    entries = gather_along(kOp, entries, 0, sorter);
  }
  const Tensor given = sought(x1, x2);
  const Tensor counts =
      search_rows(kOp, expand_dims(entries, 0), reshape(given, {1, given.size()}), side);
  return reshape(counts, given.shape());
}

}  // namespace tenfuse
