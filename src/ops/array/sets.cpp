#include "tenfuse/ops/sets.hpp"

#include <algorithm>
#include <limits>
#include <optional>

#include "ops/array/indexing.hpp"
#include "ops/array/searching.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/replay.hpp"
#include "tenfuse/dtype_info.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/searching.hpp"
#include "tenfuse/ops/sorting.hpp"
#include "tenfuse/ops/statistics.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

/// Up to this many values, comparing with each takes fewer passes than a binary search.
constexpr int64_t kFewValues = 56;
constexpr int64_t kValuesPerPass = kMaxInputs - 2;
/// Additions to one histogram may be sequential, so each run of at least this many gets its own.
constexpr int64_t kNumbersPerHistogram = 4096;
constexpr int64_t kMostHistograms = 256;

/// The least and the greatest of some integers. It takes one pass, and waits for the device.
struct IntegerRange {
  int64_t low;
  int64_t high;

  IntegerRange(const char* op, const Tensor& x) {
    const auto make = [](DType wide) {
      return Results{{Expr::operand(0), wide, ReduceAxis::Columns, ReduceOp::Min},
                     {Expr::operand(0), wide, ReduceAxis::Columns, ReduceOp::Max}};
    };
    const Tensor elements = flatten(x), ends = empty({2}, {compute_type(x.dtype()), x.device()});
    launch_map(op, program_for(cached_formula(make, ends.dtype()), {elements}), elements.shape(),
               {elements}, std::array{slice(ends, 0, 0, 1), slice(ends, 0, 1, 2)});
    const auto found = ends.to(DeviceType::Cpu).to_vector<int64_t>();
    low = found[0];
    high = found[1];
  }

  bool is_narrower_than(int64_t width) const {
    int64_t span = 0;
    return !__builtin_sub_overflow(high, low, &span) && span < width;
  }
};

/// The sum of the `terms` in each of `length` bins; or without terms, the count.
Tensor histogram(const char* op, const Tensor& bins, int64_t length, Tensor terms = {}) {
  if (!terms.defined()) terms = broadcast_to(ones({}, {DType::Int64, bins.device()}), bins.shape());
  const int64_t run = std::max({kNumbersPerHistogram, 4 * length, bins.size() / kMostHistograms});
  const int64_t runs = bins.size() / run, whole = runs * run;
  if (runs < 2) return scatter_along(op, {}, {length}, 0, bins, terms);
  const auto head = [&](const Tensor& all) {
    return reshape(slice(all, 0, 0, whole), {runs, run});
  };
  Tensor total = sum(scatter_along(op, {}, {runs, length}, 1, head(bins), head(terms)), 0);
  if (whole == bins.size()) return total;
  return scatter_along(op, total, {length}, 0, slice(bins, 0, whole, {}),
                       slice(terms, 0, whole, {}));
}

/// The elements in order, as runs of equal ones.
class Runs {
 public:
  Runs(const char* op, const Tensor& x) : op_(op) {
    check_defined(op, {x});
    shape_ = x.shape();
    const Tensor elements = flatten(x.detach());
    const int64_t size = x.size();
    order_ = argsort(elements);
    sorted_ = gather_along(op, elements, 0, order_);
    const DType index = size <= std::numeric_limits<int32_t>::max() ? DType::Int32 : DType::Int64;
    // Every run but the first has a mark where it starts, and beside it that place.
    const Tensor marked = empty({2, size}, {index, x.device()});
    const Tensor marks = select(marked, 0, 0), places = select(marked, 0, 1);
    const auto mark = [](DType index) {
      const auto [value, previous, place] = operands<3>();
      const Expr is_new = value != previous;
      return Results{{is_new, index}, {where(is_new, place + 1, 0), index}};
    };
    const Tensor later = slice(sorted_, 0, 1, {});
    assign(slice(marked, 1, 0, 1), 0);
    write_map(op, cached_formula(mark, index),
              {later, slice(sorted_, 0, 0, -1), positions(later.shape(), x.device())},
              {slice(marks, 0, 1, {}), slice(places, 0, 1, {})});
    run_ = cumulative_sum(marks, 0, index);
    const int64_t count = size == 0 ? 0 : select(run_, 0, -1).item<int64_t>() + 1;
    bounds_ = scatter_along(op, {}, {count + 1}, 0, run_, places);
    assign(select(bounds_, 0, -1), size);
  }

  Tensor values() const { return gather_along(op_, sorted_, 0, starts()); }
  Tensor firsts() const { return gather_along(op_, order_, 0, starts()); }
  Tensor counts() const {
    const Formula& difference = cached_formula([] {
      return Result{Expr::operand(0) - Expr::operand(1), DType::Int64};
    });
    return apply_map(op_, difference, {slice(bounds_, 0, 1, {}), starts()})[0];
  }
  Tensor inverse() const {
    return reshape(scatter_along(op_, {}, run_.shape(), 0, order_, run_), shape_)
        .astype(DType::Int64);
  }

 private:
  Tensor starts() const { return slice(bounds_, 0, 0, -1); }

  const char* op_;
  Shape shape_;
  Tensor order_;
  Tensor sorted_;
  /// For each element in order, which run it is in.
  Tensor run_;
  /// Where each run starts, and where the last ends.
  Tensor bounds_;
};

/// The values and their counts by a histogram, if they are integers close together. That is far
/// quicker than a sort.
std::optional<Unique> counted(const char* op, const Tensor& x) {
  check_defined(op, {x});
  if (!is_integer(x.dtype()) || x.size() == 0) return std::nullopt;
  const IntegerRange range(op, x);
  if (!range.is_narrower_than(x.size())) return std::nullopt;
  const Tensor values = flatten(x);
  const Tensor bins = range.low == 0 ? values.astype(compute_type(x.dtype()))
                                     : values.astype(DType::Int64) - range.low;
  const Tensor counts = histogram(op, bins, range.high - range.low + 1);
  const Tensor present = flat_nonzero(counts);
  return Unique{.values = (present + range.low).astype(x.dtype()),
                .counts = gather_along(op, counts, 0, present)};
}

Tensor compared_with_each(const char* op, const Tensor& x, const Tensor& values) {
  const auto make = [](int64_t count) {
    Expr found = Expr::operand(0);
    for (int i = 0; i < count; ++i) found = found | (Expr::operand(1) == Expr::operand(2 + i));
    return found;
  };
  Tensor found = zeros({}, {.dtype = DType::Bool, .device = x.device()});
  for (int64_t first = 0; first < values.size(); first += kValuesPerPass) {
    const int64_t count = std::min(kValuesPerPass, values.size() - first);
    std::vector<Operand> operands = {found, x};
    for (int64_t i = 0; i < count; ++i) operands.emplace_back(select(values, 0, first + i));
    found = apply_map(op, cached_formula(make, count), operands)[0];
  }
  return contiguous(broadcast_to(found, x.shape()));
}

/// Through a table of the integers from `low` on, whose last entry stands for all others.
Tensor looked_up(const char* op, const Tensor& x, const Tensor& values, int64_t low, int64_t high) {
  const Formula& formula = cached_formula([] {
    const auto [given, low, high] = operands<3>();
    const Expr value = given.astype(DType::Int64);
    return where((value >= low) & (value <= high), value - low, high - low + 1);
  });
  const auto places = [&](const Tensor& each) {
    return flatten(apply_map(op, formula, {each, low, high})[0]);
  };
  const Tensor marks = broadcast_to(ones({}, {DType::Int32, x.device()}), values.shape());
  const Tensor table = scatter_along(op, {}, {high - low + 2}, 0, places(values), marks) != 0;
  return reshape(gather_along(op, table, 0, places(x)), x.shape());
}

Tensor searched_for(const char* op, const Tensor& x, const Tensor& values) {
  if (is_integer(x.dtype()) && !is_capturing() && !is_captured_by_host(x.device())) {
    const IntegerRange range(op, values);
    if (range.is_narrower_than(4 * (x.size() + values.size())))
      return looked_up(op, x, values, range.low, range.high);
  }
  const Tensor sorted = sort(values);
  const Tensor place = searchsorted(slice(sorted, 0, 0, -1), flatten(x));
  return reshape(gather_along(op, sorted, 0, place), x.shape()) == x;
}

}  // namespace

Tensor unique_values(const Tensor& x) {
  const std::optional<Unique> found = counted("unique_values", x);
  return found ? found->values : Runs("unique_values", x).values();
}

Unique unique_counts(const Tensor& x) {
  if (const std::optional<Unique> found = counted("unique_counts", x)) return *found;
  const Runs runs("unique_counts", x);
  return {.values = runs.values(), .counts = runs.counts()};
}

Unique unique_inverse(const Tensor& x) {
  const Runs runs("unique_inverse", x);
  return {.values = runs.values(), .inverse_indices = runs.inverse()};
}

Unique unique_all(const Tensor& x) {
  const Runs runs("unique_all", x);
  return {runs.values(), runs.firsts(), runs.inverse(), runs.counts()};
}

Tensor isin(const Operand& x1, const Operand& x2, bool invert) {
  constexpr const char* kOp = "isin";
  check_defined(kOp, {x1, x2});
  const Device device = common_device(kOp, {x1, x2});
  DType dtype = result_type({x1, x2});
  // An integer that the other side's dtype lacks must not wrap around to one that it has.
  if (is_integer(dtype) &&
      !(x1.is_tensor() && x2.is_tensor() && x1.tensor().dtype() == x2.tensor().dtype())) {
    dtype = DType::Int64;
  }
  const auto converted = [&](const Operand& x) {
    return x.is_tensor() ? x.tensor().detach().astype(dtype)
                         : full({}, x.number(), {dtype, device});
  };
  const Tensor x = converted(x1), values = flatten(converted(x2));
  const Tensor found =
      (values.size() <= kFewValues ? compared_with_each : searched_for)(kOp, x, values);
  return invert ? ~found : found;
}

Tensor bincount(const Tensor& x, const Tensor& weights, int64_t minlength) {
  constexpr const char* kOp = "bincount";
  check_defined(kOp, {x});
  common_device(kOp, {x, weights});
  if (!is_integer(x.dtype()))
    fail<DTypeMismatch>(kOp, "x is ", x.dtype(), "; it must be of an integer dtype");
  if (x.ndim() != 1) fail<ShapeMismatch>(kOp, "x is ", x.shape(), "; it must have one axis");
  if (weights.defined()) check_same_shape(kOp, "weights", weights, x.shape());
  if (minlength < 0)
    fail<InvalidArgument>(kOp, "minlength is ", minlength, "; it must be 0 or more");
  const Tensor bins = x.astype(compute_type(x.dtype()));
  int64_t length = minlength;
  if (x.size() > 0) {
    const IntegerRange range(kOp, bins);
    if (range.low < 0) fail<InvalidArgument>(kOp, "x holds ", range.low, "; none may be negative");
    length = std::max(length, Shape{range.high}.numel() + 1);
  }
  if (!weights.defined()) return histogram(kOp, bins, length);
  const DType dtype = is_floating(weights.dtype()) ? weights.dtype() : DType::Int64;
  return histogram(kOp, bins, length, weights.astype(compute_type(dtype))).astype(dtype);
}

}  // namespace tenfuse
