#pragma once

#include <array>
#include <cstdint>

#include "cuda/runtime/driver.hpp"

namespace tenfuse::cuda {

/// A stride counts elements. One of 0 leaves the axis a single entry.
struct TensorMapAxis {
  int64_t size = 1;
  int64_t stride = 0;
  int box = 1;
};

/// Describes to TMA four axes, from the contiguous one outwards. The swizzle is as wide as a box's
/// lines. With `round_to_tf32`, TMA rounds the float32s that the tensor cores would truncate.
void encode_tensor_map(TensorMap& map, void* data, int64_t element_bytes,
                       const std::array<TensorMapAxis, 4>& axes, bool round_to_tf32 = false);

/// An axis of images, whose `stride` counts elements. Windows start `step` apart, from position
/// `lower` to `upper` beyond the last one.
struct Im2colAxis {
  int64_t size = 1;
  int64_t stride = 0;
  int step = 1;
  int lower = 0;
  int upper = 0;
};

/// Describes to TMA's im2col mode the columns, the rows and the images, with dense `channels` of
/// half precision or float32, which is rounded to TF32. A box is 128 bytes of each of `windows`.
void encode_im2col_map(TensorMap& map, void* data, int64_t element_bytes, int64_t channels,
                       const std::array<Im2colAxis, 3>& axes, int windows);

}  // namespace tenfuse::cuda
