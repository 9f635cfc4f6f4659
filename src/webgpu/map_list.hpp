#pragma once

#include "tenfuse/map_list_descriptor.hpp"
#include "webgpu/runner.hpp"

namespace tenfuse::webgpu {

/// Runs as many maps in each launch as the adapter has bindings for.
void map_list(Runner& runner, const MapListDesc& desc);

}  // namespace tenfuse::webgpu
