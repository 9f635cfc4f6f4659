#include "platform/cgroup.hpp"

#include <fstream>

namespace tenfuse::platform {

std::vector<std::string> cgroup_folders(const std::string& controller,
                                        const std::string& membership, const std::string& root) {
  const std::string listed = "," + controller + ",";
  const std::string own_mount = root + "/" + controller;
  std::vector<std::string> folders;
  std::ifstream lines(membership);
  // A line is "id:controllers:/path", with no controllers in version 2.
  for (std::string line; std::getline(lines, line);) {
    const size_t first = line.find(':');
    const size_t second = line.find(":/");
    if (second == std::string::npos || first == second) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() && ("," + controllers + ",").find(listed) == std::string::npos) {
      continue;
    }
    for (std::string path = line.substr(second + 1);; path.erase(path.rfind('/'))) {
      folders.push_back((controllers.empty() ? root : own_mount) + path);
      if (path.empty()) break;
    }
  }
  return folders;
}

}  // namespace tenfuse::platform
