#include "platform/shared_library.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <mutex>

#include "core/fail.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse {
namespace {

std::mutex directories_mutex;

std::vector<std::string>& added_directories() {
  static auto* const directories = new std::vector<std::string>;
  return *directories;
}

}  // namespace

void add_library_directory(const std::string& directory) {
  const std::lock_guard lock(directories_mutex);
  std::vector<std::string>& directories = added_directories();
  if (std::ranges::count(directories, directory) == 0) directories.push_back(directory);
}

namespace platform {

std::optional<SharedLibrary> SharedLibrary::open(const std::string& name, std::string* error) {
  if (void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) return SharedLibrary(handle);
  const char* reason = dlerror();
  if (error != nullptr) *error = reason != nullptr ? reason : name + " could not be opened";
  return std::nullopt;
}

void* SharedLibrary::symbol(const char* name) const { return dlsym(handle_, name); }

void* EntryPoints::address(const char* name) const {
  void* found = library.symbol(name);
  if (found == nullptr) fail<BackendUnavailable>(op, title, " lacks ", name, advice);
  return found;
}

std::string library_file_name(const std::string& name, const std::string& version) {
  const std::string suffix = version.empty() ? "" : "." + version;
#ifdef __APPLE__
  return "lib" + name + suffix + ".dylib";
#else
  return "lib" + name + ".so" + suffix;
#endif
}

std::vector<std::string> library_directories() {
  const std::lock_guard lock(directories_mutex);
  std::vector<std::string> directories = added_directories();
  Dl_info info{};
  if (dladdr(&directories_mutex, &info) != 0 && info.dli_fname != nullptr) {
    const std::filesystem::path own = std::filesystem::path(info.dli_fname).parent_path();
    if (!own.empty()) directories.insert(directories.end(), {own / "tenfuse", own});
  }
  return directories;
}

}  // namespace platform
}  // namespace tenfuse
