#pragma once

#include <string>
#include <vector>

namespace tenfuse::platform {

inline constexpr const char* kOwnCgroups = "/proc/self/cgroup";
inline constexpr const char* kCgroupRoot = "/sys/fs/cgroup";

/// The folders under `root` of the groups that `membership` (a file like /proc/self/cgroup) names
/// for `controller`, and of their ancestors. They need not exist.
std::vector<std::string> cgroup_folders(const std::string& controller,
                                        const std::string& membership, const std::string& root);

}  // namespace tenfuse::platform
