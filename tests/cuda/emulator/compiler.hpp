#pragma once

#include <string>

#include "device/interface.hpp"

namespace emulator {

/// Compiles the function `entry` of an image from the stand-in for NVRTC, or finds it on disk.
/// Returns null, after the reason on standard error, if that fails.
const Kernel* load_kernel(const std::string& image, const std::string& entry);

}  // namespace emulator
