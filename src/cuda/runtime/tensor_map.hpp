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

}  // namespace tenfuse::cuda
