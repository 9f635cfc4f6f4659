#include "cpu/kernels/strip.hpp"

#include <algorithm>
#include <utility>

#include "cpu/kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/strip.cpp"
#include "hwy/foreach_target.h"

#include "cpu/kernels/pack-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_SCALAR
StripKernel find_strip_kernel(std::span<const StripStep> /*steps*/) { return nullptr; }
#else

using Op = StripStep::Op;
using enum StripStep::Op;
using Part = Pack<float, 1>;
using Strip = Pack<float, kStrip / Part::kSize>;

constexpr int64_t kStripBytes = kStrip * sizeof(float);

/// `x` and `y` are loaded only if the op reads them.
template <Op kOp>
HWY_INLINE Part next_part(const Part& a, float* place, const float* other) {
  [[maybe_unused]] const Part x = load<Part>(place), y = load<Part>(other);
#define TENFUSE_CASE(name, value) \
  if constexpr (kOp == (name)) return value;
  TENFUSE_EACH_STRIP_OP(TENFUSE_CASE)
#undef TENFUSE_CASE
}

/// A vector at a time, so that only the accumulator needs registers.
template <Op kOp>
HWY_INLINE void take_step(Strip& accumulator, float* x, const float* y) {
  TENFUSE_UNROLL
  for (int i = 0; i < Strip::kParts; ++i) {
    Part a;
    a.part[0] = accumulator.part[i];
    accumulator.part[i] = next_part<kOp>(a, x + i * Part::kSize, y + i * Part::kSize).part[0];
  }
}

HWY_INLINE float* strip_of(const StripStream& stream, int64_t row, int64_t offset) {
  return reinterpret_cast<float*>(stream.data + row * stream.row_step +
                                  (offset & stream.column_mask));
}

HWY_INLINE void start_row(std::span<const StripFill> fills, int64_t row) {
  for (const StripFill& fill : fills) store(splat<Strip>(*fill.column.row<float>(row)), fill.strip);
}

// Each step jumps to the next by itself. The one jump of a `switch` would often be mispredicted.
HWY_FLATTEN void run_threaded(const StripStep* steps, const StripStream* streams,
                              std::span<const StripFill> fills, Extent extent) {
  // clang-format off
#define TENFUSE_LABEL(name, value) &&at_##name,
#define TENFUSE_STEP(name, value)                                                                  \
  at_##name:                                                                                       \
  take_step<name>(accumulator, strip_of(streams[step->x], row, offset),                            \
                  strip_of(streams[step->y], row, offset));                                        \
  goto* kLabels[static_cast<int>((++step)->op)];
  // clang-format on
  static const void* const kLabels[] = {TENFUSE_EACH_STRIP_OP(TENFUSE_LABEL) && end};

  const int64_t row_bytes = extent.columns * int64_t{sizeof(float)};
  int64_t row = 0, offset = 0;
  const StripStep* step = steps;
  Strip accumulator = splat<Strip>(0);
  start_row(fills, row);
  goto* kLabels[static_cast<int>(step->op)];
  TENFUSE_EACH_STRIP_OP(TENFUSE_STEP)
end:
  offset += kStripBytes;
  if (offset == row_bytes) {
    if (++row == extent.rows) return;
    offset = 0;
    start_row(fills, row);
  }
  step = steps;
  goto* kLabels[static_cast<int>(step->op)];
#undef TENFUSE_STEP
#undef TENFUSE_LABEL
}

/// A jump takes as long as a step, so the sequences that are common have loops with none.
template <Op... kOps>
struct Sequence {
  template <size_t... kIndex>
  static HWY_INLINE void run_each(const StripStep* steps, const StripStream* streams,
                                  std::span<const StripFill> fills, Extent extent,
                                  std::index_sequence<kIndex...>) {
    const StripStream xs[] = {streams[steps[kIndex].x]...}, ys[] = {streams[steps[kIndex].y]...};
    for (int64_t row = 0; row < extent.rows; ++row) {
      start_row(fills, row);
      for (int64_t offset = 0; offset < extent.columns * int64_t{sizeof(float)};
           offset += kStripBytes) {
        Strip accumulator = splat<Strip>(0);
        (take_step<kOps>(accumulator, strip_of(xs[kIndex], row, offset),
                         strip_of(ys[kIndex], row, offset)),
         ...);
      }
    }
  }

  static HWY_FLATTEN void run(const StripStep* steps, const StripStream* streams,
                              std::span<const StripFill> fills, Extent extent) {
    run_each(steps, streams, fills, extent, std::make_index_sequence<sizeof...(kOps)>());
  }

  static constexpr Op kSteps[] = {kOps..., End};
};

template <class... Sequences>
StripKernel kernel_among(std::span<const StripStep> steps) {
  const std::pair<std::span<const Op>, StripKernel> kernels[] = {
      {Sequences::kSteps, Sequences::run}...};
  for (const auto& [ops, kernel] : kernels) {
    if (std::ranges::equal(ops, steps, {}, {}, &StripStep::op)) return kernel;
  }
  return run_threaded;
}

StripKernel find_strip_kernel(std::span<const StripStep> steps) {
  return kernel_among<
      // Sums, norms and dot products
      Sequence<Load, Accumulate>, Sequence<Load, Square, Accumulate>, Sequence<Product, Accumulate>,
      // Moments about an origin, and standardizing by them
      Sequence<Difference, Accumulate, Square, Accumulate>,
      Sequence<Difference, Multiply, Add, Store>, Sequence<Load, Divide, Store>,
      // Weighted sums
      Sequence<Product, AddProduct, Store>,
      Sequence<Product, AddProduct, AddProduct, AddProduct, Store>,
      // Squared, absolute and Huber's errors
      Sequence<Difference, Square, Accumulate>, Sequence<Difference, Abs, Accumulate>,
      Sequence<Difference, Abs, Store, Minimum, Store, Multiply, SubtractFrom, Multiply,
               Accumulate> >(steps);
}
#endif

}  // namespace
}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenfuse::cpu {

StripKernel strip_kernel(std::span<const StripStep> steps) {
  return TENFUSE_DISPATCH(find_strip_kernel)(steps);
}

}  // namespace tenfuse::cpu
#endif
