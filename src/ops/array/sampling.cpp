#include "tenfuse/ops/sampling.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "expr/node.hpp"
#include "ops/array/axes.hpp"
#include "ops/array/indexing.hpp"
#include "ops/array/random_state.hpp"
#include "ops/array/searching.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/number_range.hpp"
#include "ops/core/replay.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/sorting.hpp"
#include "tenfuse/ops/statistics.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

constexpr const char* kMultinomial = "multinomial";

/// An element's 64 random bits. A formula's first operands are its index, the key and the counter.
Expr word_of_element() {
  const auto [index, key, first] = operands<3>();
  return random_word(key, first + index);
}

Expr bits_of(const Expr& word, int lowest, int count) {
  return (word >> lowest) & static_cast<int64_t>((uint64_t{1} << count) - 1);
}

/// A range has up to so many bits. The chances of two numbers differ by at most 2^-16 of
/// themselves.
enum class RangeBits : uint8_t { Sixteen, ThirtyTwo, FortySeven, Any };

/// The whole part of `range` times a fraction of 93 bits, in limbs of 31.
Expr scaled_by_long_fraction(const Expr& range) {
  constexpr int64_t kOtherKey = 0x1f83d9abfb41bd6b;
  const auto [index, key, first] = operands<3>();
  const Expr word = word_of_element(), other = random_word(key ^ kOtherKey, first + index);
  const Expr high = range >> 31, low = bits_of(range, 0, 31);
  Expr whole = 0;
  for (const Expr& limb : {bits_of(other, 0, 31), bits_of(word, 0, 31), bits_of(word, 32, 31)})
    whole = limb * high + (whole >> 31) + ((limb * low + bits_of(whole, 0, 31)) >> 31);
  return whole;
}

/// Uniform below `range`. A narrow one needs no division: the bits are a fraction that scales it.
Expr integer_below(const Expr& range, RangeBits bits) {
  const Expr word = word_of_element();
  if (bits == RangeBits::Any) return scaled_by_long_fraction(range);
  if (bits == RangeBits::FortySeven) return bits_of(word, 0, 63) % range;
  if (bits == RangeBits::Sixteen) return (bits_of(word, 32, 32) * range) >> 32;
  return (bits_of(word, 32, 31) * range + ((bits_of(word, 0, 31) * range) >> 31)) >> 31;
}

Tensor draw_elements(const char* op, const Formula& formula, const Shape& shape, Device device,
                     const Generator& generator, Operands others) {
  const auto [key, first] = take_counter_operands(generator, shape.numel(), device);
  std::vector<Operand> operands = {positions(shape, device), key, first};
  operands.insert(operands.end(), others.begin(), others.end());
  return apply_map(op, formula, operands)[0];
}

/// `value` if `weight` is finite and not negative, else NaN.
Expr if_weight(const Expr& weight, const Expr& value) {
  using Limits = std::numeric_limits<double>;
  const Expr bad = Limits::quiet_NaN();
  return where(weight >= 0, where(weight < Limits::infinity(), value, bad), bad);
}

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
    const Expr word = word_of_element();
    const auto fraction = [&](int lowest) {
      return bits_of(word, lowest, 24).astype(DType::Int32).astype(DType::Float32) * 0x1p-24;
    };
    // With 24 bits, some class of a large vocabulary would often arrive at once, however unlikely.
    const Expr uniform = fraction(32) + (fraction(0) + 0x1p-25) * 0x1p-24;
    const Expr time = -log1p(-minimum(uniform, 1 - 0x1p-24));
    // Under the roots no weight overflows or vanishes. NaN sorts first, so a bad weight is seen.
    const Expr speed = sqrt(weight) / sqrt(time);
    return Result{if_weight(weight, speed), wide};
  };
  const Tensor speeds =
      draw_elements(kMultinomial, cached_formula(make, compute_type(rows.dtype())), rows.shape(),
                    rows.device(), generator, {rows});
  const Tensor winners = count == 1 ? argmax(speeds, 1, true) : topk(speeds, count).indices;
  check_marks(gather_along(kMultinomial, speeds, 1, winners));
  return winners;
}

/// Inverts each row's running sum. That is of integers, so that no rounding can give a class of
/// weight 0 a chance.
Tensor by_running_sum(const Tensor& rows, int64_t count, const Generator& generator) {
  const auto marked = [](DType wide) {
    const Expr weight = Expr::operand(0);
    return Result{if_weight(weight, weight), wide, ReduceAxis::Columns, ReduceOp::Max};
  };
  const Tensor largest =
      apply_map(kMultinomial, cached_formula(marked, compute_type(rows.dtype())), {rows})[0];
  const int64_t classes = rows.shape()[1];
  // A row's total stays far below 2^63, which keeps the remainder of a draw uniform.
  const int bits = 53 - static_cast<int>(std::bit_width(static_cast<uint64_t>(classes)));
  const Formula& scaled = cached_formula([] {
    const auto [weight, largest, scale] = operands<3>();
    return (weight / largest * scale).astype(DType::Int64);
  });
  const Tensor shares = apply_map(kMultinomial, scaled, {rows, largest, std::ldexp(1.0, bits)})[0];
  const Tensor sums = cumulative_sum(shares, 1);
  const Formula& pick =
      cached_formula([] { return integer_below(Expr::operand(3), RangeBits::FortySeven); });
  const Tensor picks = draw_elements(kMultinomial, pick, {rows.shape()[0], count}, rows.device(),
                                     generator, {slice(sums, 1, -1, {})});
  const Tensor drawn = search_rows(kMultinomial, slice(sums, 1, 0, -1), picks, SearchSide::Right);
  // Last, so that the device works while the host launches. Bad weights do no harm until then.
  check_marks(largest);
  return drawn;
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
  const auto make = [](DType dtype, RangeBits bits) {
    return Result{Expr::operand(3) + integer_below(Expr::operand(4), bits), dtype};
  };
  const RangeBits bits = range <= 1 << 16            ? RangeBits::Sixteen
                         : range <= int64_t{1} << 32 ? RangeBits::ThirtyTwo
                         : range <= int64_t{1} << 47 ? RangeBits::FortySeven
                                                     : RangeBits::Any;
  return draw_elements(kOp, cached_formula(make, dtype, bits), shape, options.device, generator,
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
