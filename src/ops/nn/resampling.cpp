// With a simple ratio of sizes the weights repeat, and the outputs that share them are one map over
// strided views. Any other ratio gathers its taps by a table.

#include "ops/nn/resampling.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "ops/array/axes.hpp"
#include "ops/array/indexing.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/replay.hpp"
#include "ops/nn/windows.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

using Taps = std::span<const Resampling::Tap>;

/// Each is a launch, which soon costs more than the table's extra pass over memory.
constexpr size_t kMostRepeats = 12;

/// Outputs whose taps are those of the first, moved on by `step` inputs each time.
struct Repeat {
  windows::Steps outputs;
  int64_t step;
};

bool is_moved_by(int64_t distance, Taps first, Taps later) {
  return std::ranges::equal(first, later, [&](const auto& a, const auto& b) {
    // Coordinates that are equal in exact arithmetic differ by their rounding.
    return a.index + distance == b.index && std::fabs(a.weight - b.weight) < 1e-13;
  });
}

/// Nothing, if there would be too many.
std::optional<std::vector<Repeat>> find_repeats(const Resampling& map) {
  const int64_t common = std::gcd(map.inputs(), map.outputs());
  const int64_t period = map.outputs() / common, step = map.inputs() / common;
  std::vector<Repeat> repeats;
  for (int64_t phase = 0; phase < period; ++phase) {
    for (int64_t first = phase; first < map.outputs();) {
      const Taps taps = map.taps(first);
      if (repeats.size() == kMostRepeats || std::ssize(taps) > kMaxInputs) return std::nullopt;
      int64_t count = 1;
      while (first + count * period < map.outputs() &&
             is_moved_by(count * step, taps, map.taps(first + count * period))) {
        ++count;
      }
      repeats.push_back({{first, count, period}, step});
      first += count * period;
    }
  }
  return repeats;
}

/// A table is filled up with weights of 0.
enum class TapWeights : uint8_t { Ones, NonZero, Any };

/// Of operands that are a tap and its weight in turn.
const Formula& weighted_sum(int64_t taps, DType dtype, TapWeights weights) {
  const auto make = [](int64_t taps, DType dtype, TapWeights weights) {
    const auto term = [&](int tap) {
      const Expr value = Expr::operand(2 * tap), weight = Expr::operand(2 * tap + 1);
      if (weights == TapWeights::Ones) return value;
      return (weights == TapWeights::Any ? where(weight == 0, 0, value) : value) * weight;
    };
    Expr total = term(0);
    for (int tap = 1; tap < taps; ++tap) total = total + term(tap);
    return Result{total, dtype};
  };
  return cached_formula(make, taps, dtype, weights);
}

void write_repeat(const char* op, const Repeat& repeat, Taps taps, const Tensor& x, int64_t axis,
                  const Tensor& y) {
  std::vector<Operand> operands;
  for (const auto& [index, weight] : taps) {
    operands.emplace_back(windows::along(x, axis, {index, repeat.outputs.count, repeat.step}));
    operands.emplace_back(weight);
  }
  const Tensor target = windows::along(y, axis, repeat.outputs);
  if (taps.empty()) return assign(target, 0);
  const bool are_ones = std::ranges::all_of(taps, [](const auto& tap) { return tap.weight == 1; });
  const TapWeights weights = are_ones ? TapWeights::Ones : TapWeights::NonZero;
  write_map(op, weighted_sum(std::ssize(taps), y.dtype(), weights), operands, {target});
}

/// While a graph is captured, nothing can be uploaded in the plain way.
template <Element T>
Tensor table_on(Device device, DType dtype, const std::vector<T>& values) {
  const bool by_host = is_captured_by_host(device);
  if (!by_host && !is_capturing()) return asarray(values, {dtype, device});
  const std::vector<Scalar> numbers(values.begin(), values.end());
  if (by_host) return GraphVariable(device, dtype, numbers).tensor();
  return step_values(device, dtype, std::ssize(numbers), [numbers] { return numbers; });
}

Tensor by_table(const char* op, const Resampling& map, const Tensor& x, int64_t axis, DType dtype) {
  const int64_t outputs = map.outputs();
  int64_t width = 1;
  for (int64_t i = 0; i < outputs; ++i) width = std::max(width, std::ssize(map.taps(i)));
  std::vector<int64_t> indices(width * outputs);
  std::vector<double> weights(width * outputs);
  for (int64_t i = 0; i < outputs; ++i) {
    int64_t place = i;
    for (const Resampling::Tap& tap : map.taps(i)) {
      indices[place] = tap.index;
      weights[place] = tap.weight;
      place += outputs;
    }
  }
  const Tensor index = table_on(x.device(), DType::Int64, indices);
  const Tensor gathered = gather_along(op, x, axis, spread_indices(op, x, axis, index));
  if (map.only_copies()) return gathered.astype(dtype);

  const DType wide = compute_type(dtype);
  const int64_t outer = x.shape().range(0, axis).numel();
  const Tensor taps = reshape(gathered, {outer, width, outputs, -1});
  const Tensor factors = reshape(table_on(x.device(), wide, weights), {width, outputs, 1});
  const Shape shape = with_size(x.shape(), axis, outputs);
  if (2 * width > kMaxInputs) {
    const Tensor terms = apply_map(op, weighted_sum(1, wide, TapWeights::Any), {taps, factors})[0];
    return reshape(sum(terms, 1).astype(dtype), shape);
  }
  std::vector<Operand> operands;
  for (int64_t tap = 0; tap < width; ++tap) {
    operands.emplace_back(select(taps, 1, tap));
    operands.emplace_back(select(factors, 0, tap));
  }
  return reshape(apply_map(op, weighted_sum(width, dtype, TapWeights::Any), operands)[0], shape);
}

}  // namespace

void Resampling::add_tap(int64_t index, double weight) {
  if (weight == 0) return;
  if (std::ssize(taps_) > starts_.back() && taps_.back().index == index) {
    taps_.back().weight += weight;
  } else {
    taps_.push_back({index, weight});
  }
}

bool Resampling::only_copies() const {
  for (int64_t i = 0; i < outputs(); ++i) {
    if (taps(i).size() != 1 || taps(i)[0].weight != 1) return false;
  }
  return true;
}

bool Resampling::only_repeats() const {
  if (outputs() % inputs_ != 0 || !only_copies()) return false;
  const int64_t times = outputs() / inputs_;
  for (int64_t i = 0; i < outputs(); ++i) {
    if (taps_[i].index != i / times) return false;
  }
  return true;
}

Resampling Resampling::transposed() const {
  Resampling result(outputs());
  result.starts_.assign(inputs_ + 1, 0);
  for (const Tap& tap : taps_) ++result.starts_[tap.index + 1];
  std::partial_sum(result.starts_.begin(), result.starts_.end(), result.starts_.begin());
  result.taps_.resize(taps_.size());
  std::vector<int64_t> next = result.starts_;
  for (int64_t i = 0; i < outputs(); ++i) {
    for (const Tap& tap : taps(i)) result.taps_[next[tap.index]++] = {i, tap.weight};
  }
  return result;
}

Tensor Resampling::apply(const char* op, const Tensor& x, int64_t axis, DType dtype) const {
  const std::optional<std::vector<Repeat>> repeats = find_repeats(*this);
  if (!repeats && x.size() > 0) return by_table(op, *this, x, axis, dtype);
  const Tensor y = empty(with_size(x.shape(), axis, outputs()), {dtype, x.device()});
  if (y.size() == 0) return y;
  for (const Repeat& repeat : *repeats)
    write_repeat(op, repeat, taps(repeat.outputs.first), x, axis, y);
  return y;
}

}  // namespace tenfuse
