#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace tenfuse::platform {

/// The instructions that both the processor and the system support.
struct ProcessorFeatures {
  bool avx2 = false;    ///< With FMA, F16C and BMI2.
  bool avx512 = false;  ///< F, CD, BW, DQ and VL.
  bool avx512_vnni = false;
  bool avx512_bf16 = false;
  bool amx = false;  ///< bfloat16 and int8 tiles. They also need `request_amx`.
  bool neon = false;
  bool neon_dot = false;
  bool is_amd = false;
};

/// Bytes of data cache: one core's first level, and one processor's share of the second.
struct CacheSizes {
  int64_t level1 = int64_t{32} << 10;
  int64_t level2 = int64_t{512} << 10;
};

ProcessorFeatures processor_features();
std::string processor_name();
CacheSizes cache_sizes();
/// Asks the system to save this process's tile registers, and tells whether it will.
bool request_amx();

/// The processors in this thread's affinity mask, or fewer under a container's CPU quota.
int usable_processors();
/// The tightest CPU quota, in processors and rounded up, on the groups that `membership` (a file
/// like /proc/self/cgroup) names under the folder `root`.
std::optional<int> cgroup_processor_quota(const std::string& membership, const std::string& root);

void call_in_child_of_fork(void (*handler)());

/// This thread's rounding mode and its treatment of subnormal numbers.
uint64_t float_controls();
void set_float_controls(uint64_t controls);

/// Eases a spinning thread's load on its core.
inline void pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace tenfuse::platform
