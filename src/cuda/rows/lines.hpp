#pragma once

// The host's side of kernels/common/arguments.cuh.

#include <cstdint>
#include <initializer_list>

#include "cuda/kernels/common/arguments.cuh"
#include "cuda/runtime/context.hpp"
#include "tenfuse/descriptors.hpp"

namespace tenfuse::cuda {

inline constexpr int64_t kWarp = 32;

/// The widest load.
inline constexpr int64_t kPackBytes = 16;

/// The sizes of [outer, extent, inner].
struct LineShape {
  int64_t outer = 1;
  int64_t extent = 1;
  int64_t inner = 1;

  int64_t lines() const { return outer * inner; }
};

LineShape line_shape(const View& view);
/// An axis of size 1 gets stride 0.
arguments::Lines lines_of(const View& view);
arguments::Lines dense_lines(void* data, const LineShape& shape, int64_t element_bytes);

/// The largest power of two, up to `kPackBytes`, that divides every value.
int64_t common_alignment(const void* address, std::initializer_list<int64_t> strides);

/// The smallest power of two that is at least `value`.
int64_t power_of_two_above(int64_t value);

arguments::Divisor make_divisor(int64_t value);

/// Teams of `size` threads that lie `spacing` apart, both powers of two.
arguments::Teams make_teams(const LineShape& shape, int64_t size, int64_t spacing,
                            int64_t split_extent);

/// Teams for a reduction whose threads make `unroll` loads at once; `shape` counts loads. With
/// `across`, neighbouring lines are neighbours in memory. The result does not depend on the GPU.
arguments::Teams plan_reduction(const LineShape& shape, bool across, int unroll);

/// The same along memory, in an order that does not depend on the number of lines.
arguments::Teams plan_as_for_one_line(const LineShape& shape, int unroll);

/// Enough blocks of `threads` for all the teams.
Launch launch_of(const arguments::Teams& teams, int64_t threads = arguments::kThreads);
/// Enough blocks for `threads` in all.
Launch launch_of(int64_t threads);

}  // namespace tenfuse::cuda
