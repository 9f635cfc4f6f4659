#include "cuda/rows/lines.hpp"

#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cuda {

using arguments::kThreads;

namespace {

// More than the largest GPU holds at once, so that the last wave matters little.
constexpr int64_t kEnoughBlocks = 2048;
// A second launch costs about as much as this many rounds of loads.
constexpr int64_t kRoundsPerLaunch = 4;
// Bounds the rounding error of a thread's running sum.
constexpr int64_t kMostLoadsPerThread = 512;

int log2_of(int64_t power_of_two) { return std::countr_zero(static_cast<uint64_t>(power_of_two)); }

// Large teams shorten a thread's work, and small ones the combining at its end.
int64_t choose_team_size(const LineShape& shape, bool across, int unroll) {
  const bool has_few_lines = shape.lines() * kWarp < kEnoughBlocks * kThreads / 2;
  // Narrow teams' loads are short, so they are only for what they let one launch finish.
  // They also change the order of `map_sum`'s sums along a row.
  const bool narrow =
      has_few_lines && shape.extent <= kWarp * unroll * kRoundsPerLaunch && !get_batch_invariant();
  const int64_t spacing =
      across ? std::min(power_of_two_above(shape.inner), narrow ? 8 : kWarp) : 1;
  const int64_t most = has_few_lines ? kThreads / spacing : std::max<int64_t>(kWarp / spacing, 8);
  return std::min(power_of_two_above(ceil_div(shape.extent, unroll)), most);
}

}  // namespace

LineShape line_shape(const View& view) { return {view.shape[0], view.shape[1], view.shape[2]}; }

arguments::Lines lines_of(const View& view) {
  const auto stride = [&](int64_t axis) {
    return view.shape[axis] == 1 ? 0 : view.strides[axis] * itemsize(view.dtype);
  };
  return {reinterpret_cast<char*>(view.data()), stride(0), stride(1), stride(2)};
}

arguments::Lines dense_lines(void* data, const LineShape& shape, int64_t element_bytes) {
  const int64_t stride = shape.inner * element_bytes;
  return {static_cast<char*>(data), shape.outer == 1 ? 0 : shape.extent * stride, stride,
          shape.inner == 1 ? 0 : element_bytes};
}

int64_t common_alignment(const void* address, std::initializer_list<int64_t> strides) {
  int64_t bits = reinterpret_cast<intptr_t>(address) | kPackBytes;
  for (const int64_t stride : strides) bits |= stride;
  return bits & -bits;
}

int64_t power_of_two_above(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(value)));
}

// Granlund and Montgomery's round-up method.
arguments::Divisor make_divisor(int64_t value) {
  const int64_t above = power_of_two_above(value);
  const auto excess = static_cast<__uint128_t>(above - value) << 64;
  return {value, static_cast<uint64_t>(excess / static_cast<uint64_t>(value)) + 1, log2_of(above)};
}

arguments::Teams make_teams(const LineShape& shape, int64_t size, int64_t spacing,
                            int64_t split_extent) {
  return {.lines = shape.lines(),
          .inner = make_divisor(shape.inner),
          .extent = shape.extent,
          .split_extent = split_extent,
          .splits = linear_grid(ceil_div(shape.extent, split_extent)).x,
          .size_log2 = log2_of(size),
          .spacing_log2 = log2_of(spacing)};
}

arguments::Teams plan_reduction(const LineShape& shape, bool across, int unroll) {
  const int64_t size = choose_team_size(shape, across, unroll);
  const int64_t spacing = across ? std::min(kThreads / size, power_of_two_above(shape.inner)) : 1;
  const int64_t tiles = ceil_div(shape.lines(), kThreads / size);
  const int64_t rounds = ceil_div(shape.extent, size * unroll);
  const int64_t rounds_per_split =
      std::clamp(ceil_div(rounds, std::max<int64_t>(kEnoughBlocks / tiles, 1)), kRoundsPerLaunch,
                 kMostLoadsPerThread / unroll);
  return make_teams(shape, size, spacing, rounds_per_split * size * unroll);
}

arguments::Teams plan_as_for_one_line(const LineShape& shape, int unroll) {
  const arguments::Teams one = plan_reduction({.extent = shape.extent}, false, unroll);
  return make_teams(shape, int64_t{1} << one.size_log2, 1, one.split_extent);
}

Launch launch_of(const arguments::Teams& teams, int64_t threads) {
  const int64_t tiles = ceil_div(teams.lines, threads >> teams.size_log2);
  return {.grid = linear_grid(tiles * teams.splits),
          .block = {static_cast<unsigned>(threads)},
          .overlap = true};
}

Launch launch_of(int64_t threads) {
  return {.grid = linear_grid(ceil_div(threads, kThreads)), .block = {kThreads}, .overlap = true};
}

}  // namespace tenfuse::cuda
