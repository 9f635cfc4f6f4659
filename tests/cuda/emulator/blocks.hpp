#pragma once

#include "device/interface.hpp"

namespace emulator {

inline constexpr unsigned kMostThreads = 1024;
inline constexpr unsigned kMostSharedBytes = 163 * 1024;

/// Runs a launch to its end, one block after another; one launch runs at a time. Returns false if
/// some lanes of a warp wait for their block while others wait for the warp.
bool run_grid(const Kernel& kernel, Index3 grid, unsigned threads, unsigned shared_bytes,
              const void* const* arguments);

}  // namespace emulator
