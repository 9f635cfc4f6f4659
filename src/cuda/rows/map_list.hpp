#pragma once

#include <cstdint>
#include <string>

#include "cuda/runtime/context.hpp"
#include "tenfuse/map_list_descriptor.hpp"

namespace tenfuse::cuda {

/// The constants of kernels/rows/map_list.cuh.
struct MapListKernel {
  Program program;
  int width = 1;
  uint32_t singles = 0;

  std::string source() const;
};

void launch_map_list(Context& context, const MapListDesc& desc);

}  // namespace tenfuse::cuda
