#pragma once

#include <functional>

#include "tenfuse/backend.hpp"

namespace tenfuse {

/// For a backend that can wait for its own memory: reads `live_m` and `live_k`, and calls `run`
/// with the part of the GEMM that is left, if any.
void run_live_part(Backend& backend, const GemmDesc& desc,
                   const std::function<void(const GemmDesc&)>& run);

inline bool has_live_sizes(const GemmDesc& desc) {
  return desc.live_m.storage != nullptr || desc.live_k.storage != nullptr;
}

}  // namespace tenfuse
