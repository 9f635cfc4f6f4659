#pragma once

#include <string>
#include <vector>

#include "webgpu/api.hpp"
#include "webgpu/hardware.hpp"

namespace tenfuse::webgpu {

/// A GPU, or a driver's emulation of one.
struct Adapter {
  WGPUAdapter handle = nullptr;
  WGPUBackendType api = WGPUBackendType_Undefined;
  std::string name{};
  std::string driver{};
  WGPULimits limits{};
  Hardware hardware{};
};

/// Real GPUs first, and never empty. Throws BackendUnavailable with what to install.
const std::vector<Adapter>& adapters();

/// The adapter, its API and its limits, in a line.
std::string describe(const Adapter& adapter);

}  // namespace tenfuse::webgpu
