#include "platform/processor.hpp"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <thread>

#include "core/arithmetic.hpp"
#include "platform/cgroup.hpp"

#if defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <sched.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#endif

namespace tenfuse::platform {
namespace {

#if defined(__APPLE__)
int64_t system_number(const char* name, int64_t otherwise) {
  int64_t value = 0;
  size_t size = sizeof(value);
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value > 0 ? value : otherwise;
}
#endif

#if defined(__x86_64__)
struct Cpuid {
  explicit Cpuid(uint32_t leaf, uint32_t subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
  uint32_t eax = 0, ebx = 0, ecx = 0, edx = 0;
};

bool has_bits(uint32_t word, std::initializer_list<int> bits) {
  return std::ranges::all_of(bits, [&](int bit) { return (word >> bit & 1) != 0; });
}

/// XCR0: the registers that the system saves when it switches threads.
uint32_t saved_registers() {
  if (!has_bits(Cpuid(1).ecx, {27})) return 0;
  uint32_t low = 0, high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

#if !defined(__APPLE__)
/// The bits of a mask such as "0000,00000101".
int sharers_of_cache(const std::string& folder) {
  std::ifstream mask(folder + "/shared_cpu_map");
  int count = 0;
  char comma = 0;
  for (uint32_t word = 0; mask >> std::hex >> word; mask >> comma) count += std::popcount(word);
  // Some virtual machines claim that all processors share it.
  return std::clamp(count, 1, 4);
}
#endif

/// Version 2 keeps quota and period in one file, and version 1 in two. "max" and -1 mean none.
std::optional<int> quota_of_group(const std::string& folder) {
  int64_t quota = 0, period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::min<int64_t>(ceil_div(quota, period), INT32_MAX));
}

}  // namespace

ProcessorFeatures processor_features() {
  ProcessorFeatures features;
#if defined(__x86_64__)
  // The bit numbers are those of Intel's manual, under CPUID and XGETBV.
  const uint32_t saved = saved_registers();
  const Cpuid extended(7);
  features.avx2 = has_bits(saved, {1, 2}) && has_bits(Cpuid(1).ecx, {12, 28, 29}) &&
                  has_bits(extended.ebx, {3, 5, 8});
  features.avx512 =
      features.avx2 && has_bits(saved, {5, 6, 7}) && has_bits(extended.ebx, {16, 17, 28, 30, 31});
  features.avx512_vnni = features.avx512 && has_bits(extended.ecx, {11});
  features.avx512_bf16 = features.avx512 && has_bits(Cpuid(7, 1).eax, {5});
  features.amx =
      features.avx512 && has_bits(saved, {17, 18}) && has_bits(extended.edx, {22, 24, 25});
  features.is_amd = Cpuid(0).ebx == signature_AMD_ebx;
#elif defined(__aarch64__)
  features.neon = true;
#if defined(__APPLE__)
  features.neon_dot = system_number("hw.optional.arm.FEAT_DotProd", 0) != 0;
#else
  features.neon_dot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
#endif
  return features;
}

std::string processor_name() {
  std::array<char, 128> text{};
#if defined(__APPLE__)
  size_t size = text.size() - 1;
  sysctlbyname("machdep.cpu.brand_string", text.data(), &size, nullptr, 0);
#elif defined(__x86_64__)
  for (uint32_t part = 0; part < 3; ++part) {
    const Cpuid words(0x80000002 + part);
    std::memcpy(text.data() + part * sizeof(words), &words, sizeof(words));
  }
#endif
  std::string name = text.data();
  name.erase(0, name.find_first_not_of(' '));
  name.erase(name.find_last_not_of(' ') + 1);
  return name.empty() ? "processor" : name;
}

CacheSizes cache_sizes() {
  CacheSizes sizes;
#if defined(__APPLE__)
  sizes.level1 = system_number("hw.perflevel0.l1dcachesize", sizes.level1);
  sizes.level2 = system_number("hw.perflevel0.l2cachesize", sizes.level2) /
                 system_number("hw.perflevel0.cpusperl2", 1);
#else
  for (int index = 0; index < 4; ++index) {
    const std::string folder = "/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(index);
    int level = 0;
    int64_t kibibytes = 0;
    std::string type;
    std::ifstream(folder + "/level") >> level;
    std::ifstream(folder + "/size") >> kibibytes;
    std::ifstream(folder + "/type") >> type;
    if (kibibytes < 16 || type == "Instruction") continue;
    if (level == 1) sizes.level1 = kibibytes << 10;
    if (level == 2) sizes.level2 = (kibibytes << 10) / sharers_of_cache(folder);
  }
#endif
  return sizes;
}

bool request_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::optional<int> cgroup_processor_quota(const std::string& membership, const std::string& root) {
  std::optional<int> tightest;
  for (const std::string& folder : cgroup_folders("cpu", membership, root)) {
    if (const std::optional<int> quota = quota_of_group(folder)) {
      tightest = std::min(*quota, tightest.value_or(*quota));
    }
  }
  return tightest;
}

int usable_processors() {
  int count = static_cast<int>(std::thread::hardware_concurrency());
#if defined(__APPLE__)
  count = static_cast<int>(system_number("hw.perflevel0.logicalcpu", count));
#else
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) count = CPU_COUNT(&mask);
  const std::optional<int> quota = cgroup_processor_quota(kOwnCgroups, kCgroupRoot);
  count = std::min(count, quota.value_or(count));
#endif
  return std::max(count, 1);
}

void call_in_child_of_fork(void (*handler)()) { pthread_atfork(nullptr, nullptr, handler); }

uint64_t float_controls() {
  uint64_t controls = 0;
#if defined(__x86_64__)
  controls = _mm_getcsr();
#elif defined(__aarch64__)
  asm volatile("mrs %0, fpcr" : "=r"(controls));
#endif
  return controls;
}

void set_float_controls([[maybe_unused]] uint64_t controls) {
#if defined(__x86_64__)
  _mm_setcsr(static_cast<uint32_t>(controls));
#elif defined(__aarch64__)
  asm volatile("msr fpcr, %0" : : "r"(controls));
#endif
}

}  // namespace tenfuse::platform
