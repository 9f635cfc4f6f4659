#include "webgpu/provider.hpp"

#include "core/fail.hpp"
#include "webgpu/adapter.hpp"
#include "webgpu/backend.hpp"

namespace tenfuse::webgpu {
namespace {

std::vector<Adapter> metal_adapters() {
  std::vector<Adapter> found = adapters();
  std::erase_if(found, [](const Adapter& adapter) { return adapter.api != WGPUBackendType_Metal; });
  if (found.empty()) fail<BackendUnavailable>("metal", "no adapter runs on Metal; use webgpu");
  return found;
}

}  // namespace

Provider provider() {
  return {.type = DeviceType::WebGpu,
          .device_count = [] { return static_cast<int>(adapters().size()); },
          .start = [](int index) -> std::shared_ptr<Backend> {
            return std::make_shared<WebGpuBackend>(adapters()[index],
                                                   Device(DeviceType::WebGpu, index));
          }};
}

Provider metal_provider() {
  return {.type = DeviceType::Metal,
          .device_count = [] { return static_cast<int>(metal_adapters().size()); },
          .start = [](int index) -> std::shared_ptr<Backend> {
            return std::make_shared<WebGpuBackend>(metal_adapters()[index],
                                                   Device(DeviceType::Metal, index));
          }};
}

}  // namespace tenfuse::webgpu
