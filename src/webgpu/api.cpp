#include "webgpu/api.hpp"

#include <filesystem>

#include "core/fail.hpp"
#include "platform/shared_library.hpp"
#include "webgpu/driver_watch.hpp"

namespace tenfuse::webgpu {
namespace {

constexpr uint32_t kMajorVersion = 27;
constexpr const char* kAdvice =
    "; install wgpu-native 27 (conda-forge has it) beside libtenfuse or on the library path";

std::string find_library() {
  std::string name = platform::library_file_name("wgpu_native");
  for (const std::string& directory : platform::library_directories()) {
    const auto path = std::filesystem::path(directory) / name;
    if (std::error_code ignored; std::filesystem::exists(path, ignored)) return path.string();
  }
  return name;
}

}  // namespace

Api open_api(const std::string& file) {
  std::string error;
  const auto library = platform::SharedLibrary::open(file, &error);
  if (!library) fail<BackendUnavailable>("webgpu", error, kAdvice);

  const platform::EntryPoints entry_points{*library, "webgpu", file, kAdvice};
  const uint32_t major =
      reinterpret_cast<uint32_t (*)()>(entry_points.address("wgpuGetVersion"))() >> 24;
  if (major != kMajorVersion) {
    fail<BackendUnavailable>("webgpu", file, " is version ", major, kAdvice);
  }
  DriverWatch::install(*library);
  return {entry_points};
}

const Api& api() {
  static const Api& table = *new Api(open_api(find_library()));
  return table;
}

}  // namespace tenfuse::webgpu
