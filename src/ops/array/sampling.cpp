#include "tenfuse/ops/sampling.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "ops/array/axes.hpp"
#include "ops/array/indexing.hpp"
#include "ops/array/random_state.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/number_range.hpp"
#include "ops/core/replay.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/pad.hpp"
#include "tenfuse/ops/searching.hpp"
#include "tenfuse/ops/sorting.hpp"
#include "tenfuse/ops/statistics.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

constexpr const char* kMultinomial = "multinomial";
/// A float32 draw has 24 random bits. Not every device has float64, so more bits take more draws.
constexpr int kBitsPerDraw = 24;
constexpr int kMostDraws = 3;

/// Draw `which` of an element. A formula's first operands are its index, the key and the counter.
Expr draw_of_element(int which) {
  const auto [index, key, first] = operands<3>();
  return random_uniform(key, first + kMostDraws * index + which);
}

Expr bits_of_element(int which) {
  return (draw_of_element(which) * double{1 << kBitsPerDraw})
      .astype(DType::Int32)
      .astype(DType::Int64);
}

/// Uniform below `range`. One or two draws scale without a division, up to 2^8 and 2^32, where the
/// chances of two numbers differ by at most 2^-16 of themselves.
Expr integer_below(const Expr& range, int draws) {
  if (draws == 1) return (bits_of_element(0) * range) >> kBitsPerDraw;
  if (draws == 2) {
    const Expr fraction = (bits_of_element(1) * range) >> kBitsPerDraw;
    return (bits_of_element(0) * range + fraction) >> kBitsPerDraw;
  }
  return ((bits_of_element(0) << 39) | (bits_of_element(1) << 15) | (bits_of_element(2) >> 9)) %
         range;
}

Tensor draw_elements(const char* op, const Formula& formula, const Shape& shape, Device device,
                     const Generator& generator, Operands others) {
  const Tensor state = take_counters(generator, kMostDraws * shape.numel(), device);
  std::vector<Operand> operands = {positions(shape, device), select(state, 0, 0),
                                   select(state, 0, 1)};
  operands.insert(operands.end(), others.begin(), others.end());
  return apply_map(op, formula, operands)[0];
}

Expr is_weight(const Expr& x) { return (x >= 0) & isfinite(x); }

/// Throws unless every one of `marks` is positive.
void check_marks(const Tensor& marks) {
  if (is_capturing() || is_captured_by_host(marks.device()))
    return check_indices(kMultinomial, where(marks > 0, 0, -1), 1);
  const auto least = (marks.size() == 1 ? marks : min(marks)).item<double>();
  if (std::isnan(least))
    fail<InvalidArgument>(kMultinomial, "a weight is negative, infinite or NaN");
  if (least <= 0) {
    fail<InvalidArgument>(kMultinomial,
                          "a row has too few positive weights; it needs one, or "
                          "without replacement one for each sample");
  }
}

/// Each class arrives after an exponential time at the rate of its weight, and the first ones win.
Tensor by_race(const Tensor& rows, int64_t count, const Generator& generator) {
  const auto make = [](DType wide) {
    const Expr weight = Expr::operand(3);
    // With 24 bits, some class of a large vocabulary would often arrive at once, however unlikely.
    const Expr uniform = draw_of_element(0) + (draw_of_element(1) + 0x1p-25) * 0x1p-24;
    const Expr time = -log1p(-minimum(uniform, 1 - 0x1p-24));
    // Under the roots no weight overflows or vanishes. NaN sorts first, so a bad weight is seen.
    const Expr speed = sqrt(weight) / sqrt(time);
    return Result{where(is_weight(weight), speed, std::numeric_limits<double>::quiet_NaN()), wide};
  };
  const Tensor speeds =
      draw_elements(kMultinomial, cached_formula(make, compute_type(rows.dtype())), rows.shape(),
                    rows.device(), generator, {rows});
  const Tensor winners = count == 1 ? argmax(speeds, 1, true) : topk(speeds, count).indices;
  check_marks(gather_along(kMultinomial, speeds, 1, winners));
  return winners;
}

/// Inverts the running sum of all rows. That is of integers, so that no rounding can give a class
/// of weight 0 a chance.
Tensor by_running_sum(const Tensor& rows, int64_t count, const Generator& generator) {
  const Formula& marked = cached_formula([] {
    const auto [least, most] = operands<2>();
    return where(is_weight(least) & is_weight(most), most,
                 std::numeric_limits<double>::quiet_NaN());
  });
  const Tensor largest =
      apply_map(kMultinomial, marked, {min(rows, 1, true), max(rows, 1, true)})[0];
  check_marks(largest);
  const int64_t classes = rows.shape()[1];
  const auto width = [](int64_t size) {
    return static_cast<int>(std::bit_width(static_cast<uint64_t>(size)));
  };
  // A row's total stays far below 2^63, which keeps the remainder of a draw uniform.
  const int bits = std::min(53 - width(classes), 62 - width(rows.size()));
  const Formula& scaled = cached_formula([] {
    const auto [weight, largest, scale] = operands<3>();
    return (weight / largest * scale).astype(DType::Int64);
  });
  const Tensor shares = apply_map(kMultinomial, scaled, {rows, largest, std::ldexp(1.0, bits)})[0];
  const Tensor sums = cumulative_sum(flatten(shares));
  const Tensor bounds = expand_dims(pad(slice(sums, 0, classes - 1, {}, classes), {1, 0}), 1);
  const Formula& pick = cached_formula([] {
    const Expr start = Expr::operand(3), end = Expr::operand(4);
    return start + integer_below(end - start, kMostDraws);
  });
  const Tensor picks = draw_elements(kMultinomial, pick, {rows.shape()[0], count}, rows.device(),
                                     generator, {slice(bounds, 0, 0, -1), slice(bounds, 0, 1, {})});
  return searchsorted(sums, picks, SearchSide::Right) % classes;
}

}  // namespace

Tensor randint(int64_t low, int64_t high, const Shape& shape, const TensorOptions& options,
               const Generator& generator) {
  constexpr const char* kOp = "randint";
  int64_t range = 0;
  if (low >= high || __builtin_sub_overflow(high, low, &range)) {
    fail<InvalidArgument>(kOp, "low is ", low, ", high is ", high,
                          "; high must be above low, by less than 2^63");
  }
  const DType dtype = options.dtype.value_or(DType::Int64);
  for (const int64_t end : {low, std::min(low + 1, high - 1), std::max(high - 2, low), high - 1}) {
    if (!holds(dtype, end) || (dtype == DType::Bool && end != 0 && end != 1))
      fail<InvalidArgument>(kOp, dtype, " cannot hold every number in [", low, ", ", high, ")");
  }
  const auto make = [](DType dtype, int draws) {
    return Result{Expr::operand(3) + integer_below(Expr::operand(4), draws), dtype};
  };
  const int draws = range <= 1 << 8 ? 1 : range <= int64_t{1} << 32 ? 2 : kMostDraws;
  return draw_elements(kOp, cached_formula(make, dtype, draws), shape, options.device, generator,
                       {low, range})
      .set_requires_grad(options.requires_grad);
}

Tensor multinomial(const Tensor& weights, int64_t num_samples, bool replacement,
                   const Generator& generator) {
  check_floating(kMultinomial, weights);
  if (weights.ndim() != 1 && weights.ndim() != 2)
    fail<ShapeMismatch>(kMultinomial, "weights is ", weights.shape(), "; it needs one axis or two");
  const int64_t classes = weights.shape()[-1];
  if (num_samples < 1 || classes < (replacement ? 1 : num_samples)) {
    fail<InvalidArgument>(kMultinomial, "cannot draw ", num_samples, " samples of ", classes,
                          " classes", replacement ? "" : " without replacement");
  }
  const Shape shape = with_size(weights.shape(), -1, num_samples);
  if (weights.size() == 0) return empty(shape, {DType::Int64, weights.device()});
  const auto draw = replacement && num_samples > 1 ? by_running_sum : by_race;
  return reshape(draw(reshape(weights.detach(), {-1, classes}), num_samples, generator), shape);
}

}  // namespace tenfuse
