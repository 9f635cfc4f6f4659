#pragma once

#include <string>

#include "cuda/rows/indexing.hpp"
#include "tenfuse/decoding_descriptors.hpp"

namespace tenfuse::cuda {

std::string rotate_and_cache_source(const Program& program);

void launch_rotate_and_cache(Context& context, const IndexFaults& faults,
                             const RotateAndCacheDesc& desc);

}  // namespace tenfuse::cuda
