#pragma once

#include <cstdint>
#include <string>

namespace tenfuse::platform {

/// Memory aligned to a cache line, on huge pages if it is large. Null if there is none, also where
/// Linux would grant the addresses and then kill the process for using them.
void* allocate_pages(int64_t bytes);
void release_pages(void* block, int64_t bytes);

/// How many more bytes fit under the tightest memory limit of the groups that `membership` names
/// under `root`. This process holds `held` bytes, perhaps untouched, and the system has `swap`.
int64_t cgroup_memory_room(const std::string& membership, const std::string& root, int64_t held,
                           int64_t swap);

}  // namespace tenfuse::platform
