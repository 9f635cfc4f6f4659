#include "platform/memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <fstream>
#include <optional>

#include "core/arithmetic.hpp"
#include "platform/cgroup.hpp"

#if defined(__linux__)
#include <sys/sysinfo.h>
#endif

namespace tenfuse::platform {
namespace {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kHugePage = int64_t{2} << 20;
// Reading the limits takes a few system calls, which is little beside paging in this much.
constexpr int64_t kBytesBetweenChecks = int64_t{16} << 20;

constexpr int64_t kBlocksBetweenProbes = 1024;

std::atomic<int64_t> held_blocks = 0;
std::atomic<int64_t> held_bytes = 0;
std::atomic<int64_t> unchecked_bytes = 0;

/// Version 2 spells "no limit" as "max", and version 1 as nearly 2^63.
std::optional<int64_t> limit_in(const std::string& file) {
  int64_t limit = 0;
  if (!(std::ifstream(file) >> limit) || limit < 0 || limit >> 60 != 0) return std::nullopt;
  return limit;
}

/// What the group uses, apart from the files' pages, which the system can take back.
int64_t anonymous_bytes(const std::string& folder, const std::string& prefix) {
  const std::string active = prefix + "active_anon";
  const std::string inactive = prefix + "inactive_anon";
  std::ifstream lines(folder + "/memory.stat");
  std::string name;
  int64_t total = 0;
  for (int64_t bytes = 0; lines >> name >> bytes;) {
    if (name == active || name == inactive) total += bytes;
  }
  return total;
}

bool has_room_for(int64_t bytes) {
  if ((unchecked_bytes += std::min(bytes, kBytesBetweenChecks)) < kBytesBetweenChecks) return true;
#if defined(__linux__)
  if (struct sysinfo machine{}; sysinfo(&machine) == 0) {
    const auto memory = static_cast<int64_t>(machine.totalram) * machine.mem_unit;
    const auto swap = static_cast<int64_t>(machine.totalswap) * machine.mem_unit;
    const int64_t held = held_bytes;
    if (bytes > memory + swap - held ||
        bytes > cgroup_memory_room(kOwnCgroups, kCgroupRoot, held, swap)) {
      return false;
    }
  }
#endif
  unchecked_bytes = 0;
  return true;
}

/// Small tensors must not take the last of a limited address space. nanobind's table of Python
/// objects grows by some 100 bytes a tensor at once, and it aborts if that fails.
bool has_room_for_bookkeeping() {
  const int64_t blocks = held_blocks + 1;
  if (blocks % kBlocksBetweenProbes != 0) return true;
  // Volatile, or the compiler would assume that it succeeds. Its pages are never touched.
  void* volatile probe = std::malloc(128 * blocks + 4096 * kBlocksBetweenProbes);
  const bool has_room = probe != nullptr;
  std::free(probe);
  return has_room;
}

void* map_huge_pages(int64_t bytes) {
  if (bytes > INT64_MAX - 2 * kHugePage) return nullptr;
  // A huge page must be aligned to its size, so map one more and trim both ends.
  const int64_t length = round_up(bytes, getpagesize());
  void* mapping =
      mmap(nullptr, length + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  const int64_t lead = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(mapping) % kHugePage);
  std::byte* block = static_cast<std::byte*>(mapping) + lead;
  if (lead > 0) munmap(mapping, lead);
  munmap(block + length, kHugePage - lead);
#if defined(MADV_HUGEPAGE)
  madvise(block, length, MADV_HUGEPAGE);
#endif
  return block;
}

}  // namespace

int64_t cgroup_memory_room(const std::string& membership, const std::string& root, int64_t held,
                           int64_t swap) {
  int64_t room = INT64_MAX;
  for (const std::string& folder : cgroup_folders("memory", membership, root)) {
    if (const auto limit = limit_in(folder + "/memory.max")) {
      const int64_t most =
          *limit + std::min(swap, limit_in(folder + "/memory.swap.max").value_or(swap));
      room = std::min(room, most - std::max(held, anonymous_bytes(folder, "")));
    } else if (const auto limit = limit_in(folder + "/memory.limit_in_bytes")) {
      const int64_t most = std::min(
          *limit + swap, limit_in(folder + "/memory.memsw.limit_in_bytes").value_or(INT64_MAX));
      room = std::min(room, most - std::max(held, anonymous_bytes(folder, "total_")));
    }
  }
  return room;
}

void* allocate_pages(int64_t bytes) {
  if (!has_room_for(bytes) || !has_room_for_bookkeeping()) return nullptr;
  void* block = bytes < kHugePage ? std::aligned_alloc(kCacheLine, round_up(bytes, kCacheLine))
                                  : map_huge_pages(bytes);
  if (block == nullptr) return nullptr;
  ++held_blocks;
  held_bytes += bytes;
  return block;
}

void release_pages(void* block, int64_t bytes) {
  --held_blocks;
  held_bytes -= bytes;
  if (bytes < kHugePage) {
    std::free(block);
  } else {
    munmap(block, bytes);
  }
}

}  // namespace tenfuse::platform
