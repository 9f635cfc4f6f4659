#pragma once

#include <atomic>
#include <cstdint>

namespace tenfuse {

/// What `stats()` reports. The seam counts launches and fallbacks, Storage counts bytes, and a GPU
/// backend counts its compiles.
struct Counters {
  std::atomic<int64_t> launches = 0;
  std::atomic<int64_t> cpu_fallbacks = 0;
  std::atomic<int64_t> compiles = 0;
  std::atomic<int64_t> peak_bytes = 0;
  std::atomic<int64_t> live_bytes = 0;
};

inline constinit Counters counters;

}  // namespace tenfuse
