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

  const auto find = [&](const char* name) {
    void* symbol = library->symbol(name);
    if (symbol == nullptr) fail<BackendUnavailable>("webgpu", file, " lacks ", name, kAdvice);
    return symbol;
  };
  const uint32_t major = reinterpret_cast<uint32_t (*)()>(find("wgpuGetVersion"))() >> 24;
  if (major != kMajorVersion) {
    fail<BackendUnavailable>("webgpu", file, " is version ", major, kAdvice);
  }
  DriverWatch::install(*library);
  Api table;
#define TENFUSE_LOAD(name) table.name = reinterpret_cast<decltype(table.name)>(find("wgpu" #name));
  TENFUSE_WGPU_FUNCTIONS(TENFUSE_LOAD)
#undef TENFUSE_LOAD
  return table;
}

const Api& api() {
  static const Api table = open_api(find_library());
  return table;
}

}  // namespace tenfuse::webgpu
