#include "cuda/runtime/nvrtc.hpp"

#include <algorithm>
#include <string>
#include <vector>

#include "core/fail.hpp"
#include "cuda/runtime/driver.hpp"
#include "platform/environment.hpp"
#include "platform/shared_library.hpp"

namespace tenfuse::cuda {
namespace {

using platform::library_file_name;
using platform::SharedLibrary;

constexpr int kNewestMajor = 13;

// A driver loads the cubins of any compiler of its own major version, but of no later one.
int newest_usable_major() {
  try {
    return std::min(driver_version() / 1000, kNewestMajor);
  } catch (const BackendUnavailable&) {
    return kNewestMajor;
  }
}

// What to put before a library's file name, in order. With nothing there, the system's loader gives
// a copy that is already loaded, or else looks in its own places.
std::vector<std::string> search_prefixes() {
  std::vector<std::string> prefixes;
  for (const std::string& directory : platform::library_directories()) {
    prefixes.push_back(directory + "/");
  }
  prefixes.emplace_back();
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto root = platform::environment_variable(variable)) {
      prefixes.insert(prefixes.end(), {*root + "/lib64/", *root + "/lib/"});
    }
  }
  prefixes.emplace_back("/usr/local/cuda/lib64/");
  return prefixes;
}

// NVRTC asks the loader for its built-ins by bare name, which finds them only if they are in the
// system's places or already loaded.
void load_builtins(const Nvrtc& api) {
  const std::string name = library_file_name("nvrtc-builtins", concat(api.major, ".", api.minor));
  for (const std::string& prefix : search_prefixes()) {
    if (SharedLibrary::open(prefix + name)) return;
  }
}

Nvrtc open_nvrtc() {
  const int newest = newest_usable_major();
  std::string passed_over;
  for (int major = newest; major >= kOldestNvrtc.first; --major) {
    for (const std::string& prefix : search_prefixes()) {
      const auto library =
          SharedLibrary::open(prefix + library_file_name("nvrtc", std::to_string(major)));
      if (!library) continue;
      const platform::EntryPoints entry_points{*library, "cuda", "NVRTC"};
      Nvrtc api{entry_points};
      api.nvrtcVersion(&api.major, &api.minor);
      if (std::pair(api.major, api.minor) >= kOldestNvrtc) {
        load_builtins(api);
        return api;
      }
      passed_over = concat(", but for ", api.major, ".", api.minor, ", and the kernels need ",
                           kOldestNvrtc.first, ".", kOldestNvrtc.second, " or later");
    }
  }
  fail<BackendUnavailable>("cuda", "found no NVRTC that this driver can use (",
                           library_file_name("nvrtc", std::to_string(newest)), ")", passed_over,
                           "; ", how_to_install_nvrtc());
}

}  // namespace

std::string how_to_install_nvrtc() {
  const int major = newest_usable_major();
  return concat("run `pip install --upgrade ",
                major == 12 ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc",
                "`, or install the latest CUDA ", major, " toolkit and set CUDA_HOME");
}

const Nvrtc& nvrtc() {
  static const Nvrtc& api = *new Nvrtc(open_nvrtc());
  return api;
}

}  // namespace tenfuse::cuda
