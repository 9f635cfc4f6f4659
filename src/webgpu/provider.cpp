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

template <DeviceType kType, auto kList>
Provider provider_of() {
  return {.type = kType,
          .device_count = [] { return static_cast<int>(kList().size()); },
          .start = [](int index) -> std::shared_ptr<Backend> {
            return std::make_shared<WebGpuBackend>(kList()[index], Device(kType, index));
          }};
}

}  // namespace

Provider provider() { return provider_of<DeviceType::WebGpu, adapters>(); }

Provider metal_provider() { return provider_of<DeviceType::Metal, metal_adapters>(); }

}  // namespace tenfuse::webgpu
