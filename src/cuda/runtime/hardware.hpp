#pragma once

#include <cstdint>
#include <string>

namespace tenfuse::cuda {

/// What kernel selection knows of a GPU.
struct Hardware {
  std::string name{};
  /// Major times 10 plus minor: 80 for an A100, 90 for an H100.
  int compute_capability = 0;
  int multiprocessors = 0;
  /// The most that one block can opt in to.
  int64_t shared_bytes_per_block = 0;
  int64_t shared_bytes_per_multiprocessor = 0;
  int64_t l2_bytes = 0;
  int64_t memory_bytes = 0;
  double clock_hertz = 0;
  double memory_bytes_per_second = 0;

  /// The compiler's name for this GPU: "sm_80", "sm_90a".
  std::string architecture() const {
    return "sm_" + std::to_string(compute_capability) + (compute_capability == 90 ? "a" : "");
  }
};

}  // namespace tenfuse::cuda
