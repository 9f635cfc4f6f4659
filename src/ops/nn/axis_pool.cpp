#include "ops/nn/axis_pool.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/arithmetic.hpp"
#include "ops/core/apply_map.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::windows {
namespace {

using autograd::Backward;
using autograd::Gradients;

/// A kernel's operands are the result so far, the choice, the number of its first tap, the divisor,
/// and then the taps.
constexpr int kFirstTap = 4;
constexpr int64_t kTapsPerKernel = kMaxInputs - 2;

/// Evenly spaced windows that are alike once their padding is left out.
struct Run {
  Steps windows;
  /// The elements of the first window.
  Steps taps;
  /// From the elements of one window to those of the next.
  int64_t stride;
  int64_t divisor;

  /// One tap of every window.
  Steps across(int64_t tap) const { return {taps.first + tap * taps.step, windows.count, stride}; }
  /// Every tap of one window.
  Steps within(int64_t window) const {
    return {taps.first + window * stride, taps.count, taps.step};
  }
  Steps only(int64_t window) const { return {windows.first + window * windows.step, 1}; }
};

/// The windows' pattern repeats `gcd(size, count)` times.
std::vector<Run> adaptive_runs(const Slide& slide) {
  const int64_t repeats = std::gcd(slide.size, slide.count);
  const int64_t size = slide.size / repeats, count = slide.count / repeats;
  std::vector<Run> runs;
  for (int64_t window = 0; window < count; ++window) {
    const int64_t first = window * size / count;
    const int64_t taps = ceil_div((window + 1) * size, count) - first;
    runs.push_back({{window, repeats, count}, {first, taps}, size, taps});
  }
  return runs;
}

std::vector<Run> runs_of(const AxisPool& pool) {
  const Slide& slide = pool.slide;
  if (pool.is_adaptive) return adaptive_runs(slide);
  const Steps whole = inside({-slide.before, slide.count, slide.stride},
                             std::max<int64_t>(slide.size - slide.span() + 1, 0));
  std::vector<Run> runs;
  for (int64_t window = 0; window < slide.count; window += runs.back().windows.count) {
    const Steps taps = inside({slide.position(window, 0), slide.taps, slide.dilation}, slide.size);
    const Steps counted = inside({window * slide.stride, slide.taps, slide.dilation},
                                 slide.before + slide.size + slide.after);
    runs.push_back({{window, taps.count == slide.taps ? whole.count : 1},
                    {slide.position(window, taps.first), taps.count, slide.dilation},
                    slide.stride,
                    pool.divisor.value_or(pool.counts_padding ? counted.count : taps.count)});
  }
  return runs;
}

Tensor resized(const Tensor& x, int64_t axis, int64_t size, DType dtype) {
  Shape shape = x.shape();
  shape[axis] = size;
  return empty(shape, {.dtype = dtype, .device = x.device()});
}

/// One kernel's share of a run's taps.
struct Pass {
  int64_t taps;
  bool is_first;
  bool is_last;
  bool has_choice;
  DType dtype;

  bool operator==(const Pass&) const = default;
};

Results maximum_results(const Pass& pass, DType choice_dtype) {
  const auto [earlier, earlier_choice, first_tap, divisor] = operands<kFirstTap>();
  Expr best = pass.is_first ? Expr::operand(kFirstTap) : earlier;
  Expr choice = (pass.is_first ? first_tap : earlier_choice).astype(DType::Int32);
  for (int tap = pass.is_first ? 1 : 0; tap < pass.taps; ++tap) {
    const Expr x = Expr::operand(kFirstTap + tap);
    const Expr wins = (x > best) + (x != x);  // NOLINT(misc-redundant-expression): NaN wins.
    best = pass.has_choice ? where(wins, x, best) : maximum(best, x);
    choice = where(wins, first_tap.astype(DType::Int32) + tap, choice);
  }
  if (!pass.has_choice) return {{best, pass.dtype}};
  return {{best, pass.dtype}, {choice, choice_dtype}};
}

Result sum_result(const Pass& pass) {
  const auto [earlier, choice, first_tap, divisor] = operands<kFirstTap>();
  std::optional<Expr> sum;
  if (!pass.is_first) sum = earlier;
  for (int tap = 0; tap < pass.taps; ++tap) {
    const Expr x = Expr::operand(kFirstTap + tap);
    if (pass.has_choice) {
      sum = where(choice.astype(DType::Int32) - first_tap == tap, x, sum.value_or(0));
    } else {
      sum = sum ? *sum + x : x;
    }
  }
  return {pass.is_last && !pass.has_choice ? *sum / divisor : *sum, pass.dtype};
}

/// Calls `launch(pass, operands)` for as many taps at a time as a kernel reads.
template <class Launch>
void for_each_pass(const Tensor& x, int64_t axis, const Run& run, const Tensor& earlier,
                   const Tensor& choice, const Launch& launch) {
  for (int64_t first = 0; first < run.taps.count; first += kTapsPerKernel) {
    const int64_t last = std::min(first + kTapsPerKernel, run.taps.count);
    std::vector<Operand> operands = {earlier, choice, first, run.divisor};
    for (int64_t tap = first; tap < last; ++tap)
      operands.emplace_back(along(x, axis, run.across(tap)));
    launch(
        Pass{last - first, first == 0, last == run.taps.count, choice.defined(), earlier.dtype()},
        operands);
  }
}

Tensor part_of(const Tensor& y, int64_t axis, const Steps& windows) {
  return y.defined() ? along(y, axis, windows) : y;
}

Scalar lowest(DType dtype) {
  if (is_floating(dtype)) return -std::numeric_limits<double>::infinity();
  return dtype == DType::UInt8 ? 0
                               : std::numeric_limits<int64_t>::min() >> (64 - 8 * itemsize(dtype));
}

void write_maxima(const AxisPool& pool, const Tensor& x, const Tensor& y, const Tensor& choices) {
  const auto guard = no_grad();
  for (const Run& run : runs_of(pool)) {
    const Tensor target = along(y, pool.axis, run.windows);
    const Tensor choice = part_of(choices, pool.axis, run.windows);
    std::vector<Tensor> targets = {target};
    if (choice.defined()) targets.push_back(choice);
    if (run.taps.count == 0) {
      // Dilation can carry a window over every element.
      assign(target, lowest(y.dtype()));
      if (choice.defined()) assign(choice, 0);
    }
    for_each_pass(x, pool.axis, run, target, choice, [&](const Pass& pass, Operands operands) {
      const Formula& formula =
          cached_formula([](const Pass& pass, DType dtype) { return maximum_results(pass, dtype); },
                         pass, targets.back().dtype());
      launch_map(pool.op, program_for(formula, operands), target.shape(), operands, targets);
    });
  }
}

void write_sums(const AxisPool& pool, const Tensor& x, const Tensor& y, const Tensor& choices) {
  const auto guard = no_grad();
  const int64_t axis = pool.axis;
  const DType wide = compute_type(y.dtype());
  for (const Run& run : runs_of(pool)) {
    const Tensor target = along(y, axis, run.windows);
    if (run.taps.count == 0) assign(target, 0);
    if (!choices.defined() && run.taps.count > kTapsPerKernel * run.windows.count) {
      for (int64_t window = 0; window < run.windows.count; ++window) {
        const Tensor average = mean(along(x, axis, run.within(window)).astype(wide), axis, true);
        assign(along(y, axis, run.only(window)),
               average * (static_cast<double>(run.taps.count) / static_cast<double>(run.divisor)));
      }
      continue;
    }
    const bool widens = wide != y.dtype() && run.taps.count > kTapsPerKernel;
    const Tensor partial = widens ? resized(y, axis, run.windows.count, wide) : target;
    const Tensor choice = part_of(choices, axis, run.windows);
    for_each_pass(x, axis, run, partial, choice, [&](Pass pass, Operands operands) {
      const Tensor& output = pass.is_last ? target : partial;
      pass.dtype = output.dtype();
      const Formula& formula =
          cached_formula([](const Pass& pass) { return sum_result(pass); }, pass);
      launch_map(pool.op, program_for(formula, operands), target.shape(), operands, {&output, 1});
    });
  }
}

void add_shares(const AxisPool& pool, const Tensor& y, const Tensor& x, const Tensor& choices) {
  const auto guard = no_grad();
  const int64_t axis = pool.axis;
  const Formula& formula = cached_formula(
      [](DType dtype, bool has_choice) {
        const auto [earlier, y, choice, tap, divisor] = operands<5>();
        return Result{
            earlier + (has_choice ? where(choice.astype(DType::Int32) == tap, y, 0) : y / divisor),
            dtype};
      },
      x.dtype(), choices.defined());
  for (const Run& run : runs_of(pool)) {
    const auto add = [&](const Steps& elements, const Steps& windows, const Operand& tap) {
      const Tensor target = along(x, axis, elements);
      const std::vector<Operand> operands = {target, along(y, axis, windows),
                                             part_of(choices, axis, windows), tap, run.divisor};
      launch_map(pool.op, program_for(formula, operands), target.shape(), operands, {&target, 1});
    };
    // Neither one tap of many windows nor one window has an element twice. Take the fewer kernels.
    if (run.taps.count <= std::max<int64_t>(run.windows.count, 3)) {
      for (int64_t tap = 0; tap < run.taps.count; ++tap) add(run.across(tap), run.windows, tap);
      continue;
    }
    Shape shape = Shape::filled(x.ndim(), 1);
    shape[axis] = run.taps.count;
    for (int64_t window = 0; window < run.windows.count; ++window)
      add(run.within(window), run.only(window), positions(shape, x.device()));
  }
}

Tensor record_gather(const AxisPool& pool, const Tensor& y, const Tensor& x, const Tensor& choice) {
  return autograd::record(
      pool.op, y, {x}, {choice}, [pool, dtype = x.dtype()](const Backward& backward) {
        return Gradients{pool.scatter(backward.grad(), dtype, backward.saved[0])};
      });
}

}  // namespace

AxisPool::Maxima AxisPool::maxima(const Tensor& x, bool with_choice) const {
  const Tensor y = resized(x, axis, slide.count, x.dtype());
  Tensor choice;
  if (with_choice || autograd::is_tracked(x))
    choice = resized(x, axis, slide.count, slide.taps <= 256 ? DType::UInt8 : DType::Int32);
  if (y.size() > 0) write_maxima(*this, x, y, choice);
  return {record_gather(*this, y, x, choice), choice};
}

Tensor AxisPool::gather(const Tensor& x, DType dtype, const Tensor& choice) const {
  const Tensor y = resized(x, axis, slide.count, dtype);
  if (y.size() > 0) write_sums(*this, x, y, choice);
  return record_gather(*this, y, x, choice);
}

Tensor AxisPool::scatter(const Tensor& y, DType dtype, const Tensor& choice) const {
  const Tensor x = resized(y, axis, slide.size, compute_type(dtype));
  assign(x, 0);
  if (y.size() > 0) add_shares(*this, y, x, choice);
  return autograd::record(op, x.astype(dtype), {y}, {choice},
                          [*this, own = y.dtype()](const Backward& backward) {
                            return Gradients{gather(backward.grad(), own, backward.saved[0])};
                          });
}

}  // namespace tenfuse::windows
