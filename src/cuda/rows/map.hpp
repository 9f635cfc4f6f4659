#pragma once

#include <string>

#include "cuda/runtime/context.hpp"
#include "tenfuse/descriptors.hpp"

namespace tenfuse::cuda {

/// The constants of kernels/rows/item.cuh.
struct MapKernel {
  Program program;
  int width = 1;
  int unroll = 1;
  bool whole = false;
  /// A bit for each operand: the inputs, then the outputs.
  uint32_t packed = 0;
  uint32_t broadcast = 0;
  /// The most in a block, which only map_row_sum.cuh heeds.
  int threads = 256;

  std::string source() const;
};

void launch_map(Context& context, const MapDesc& desc);

}  // namespace tenfuse::cuda
