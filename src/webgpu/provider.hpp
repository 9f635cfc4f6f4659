#pragma once

#include "backend/provider.hpp"

namespace tenfuse::webgpu {

/// "webgpu:N": every adapter, real GPUs first.
Provider provider();
/// "metal:N": those of them that run on Metal.
Provider metal_provider();

}  // namespace tenfuse::webgpu
