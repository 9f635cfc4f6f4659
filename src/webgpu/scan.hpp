#pragma once

#include "webgpu/runner.hpp"

namespace tenfuse::webgpu {

void scan(Runner& runner, const ScanDesc& desc);

}  // namespace tenfuse::webgpu
