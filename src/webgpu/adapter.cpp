#include "webgpu/adapter.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "core/fail.hpp"
#include "platform/environment.hpp"

namespace tenfuse::webgpu {
namespace {

std::atomic<bool> driver_gone = false;

/// With no desktop session, Mesa's device-selection layer prints errors while it looks for the
/// display's GPU. Only this variable turns it off.
class QuietDeviceSelection {
 public:
  QuietDeviceSelection() {
    if (applies_) setenv(kSwitch, "1", 1);
  }
  QuietDeviceSelection(const QuietDeviceSelection&) = delete;
  QuietDeviceSelection& operator=(const QuietDeviceSelection&) = delete;
  ~QuietDeviceSelection() {
    if (applies_) unsetenv(kSwitch);
  }

 private:
  static constexpr const char* kSwitch = "NODEVICE_SELECT";
  bool applies_ = !platform::environment_variable("XDG_RUNTIME_DIR") &&
                  !platform::environment_variable("MESA_VK_DEVICE_SELECT") &&
                  !platform::environment_variable(kSwitch);
};

AdapterKind kind_of(WGPUAdapterType type) {
  if (type == WGPUAdapterType_CPU) return AdapterKind::Software;
  return type == WGPUAdapterType_DiscreteGPU ? AdapterKind::Discrete : AdapterKind::Integrated;
}

Adapter inspect(WGPUAdapter handle) {
  Adapter adapter{.handle = handle};
  WGPUAdapterInfo info{};
  api().AdapterGetInfo(handle, &info);
  api().AdapterGetLimits(handle, &adapter.limits);
  adapter.api = info.backendType;
  adapter.name = to_text(info.device);
  adapter.driver = to_text(info.description);

  const auto at_most = [](uint64_t value, uint64_t limit) {
    return static_cast<int64_t>(std::min(value, limit));
  };
  const WGPULimits& limits = adapter.limits;
  // Metal's count includes the arguments and wgpu's table of buffer sizes.
  const int reserved_bindings = adapter.api == WGPUBackendType_Metal ? 2 : 0;
  adapter.hardware = {
      .kind = kind_of(info.adapterType),
      .buffer_bytes = at_most(limits.maxBufferSize, uint64_t{1} << 40) / 256 * 256,
      // Kernels index a binding with 32 bits.
      .binding_bytes = at_most(limits.maxStorageBufferBindingSize, uint64_t{1} << 30),
      .storage_bindings = limits.maxStorageBuffersPerShaderStage - reserved_bindings,
      .workgroup_bytes = limits.maxComputeWorkgroupStorageSize};
  api().AdapterInfoFreeMembers(info);
  return adapter;
}

/// The instance and its adapters are never released: a driver may be gone by the time of exit.
std::vector<Adapter> find_adapters() {
  WGPUInstanceExtras extras{};
  extras.chain.sType = static_cast<WGPUSType>(WGPUSType_InstanceExtras);
  // OpenGL is left out: its compute support is partial, and probing it is noisy.
  extras.backends = WGPUInstanceBackend_Primary;
  extras.flags = WGPUInstanceFlag_DiscardHalLabels;
  WGPUInstanceDescriptor descriptor{};
  descriptor.nextInChain = &extras.chain;

  const Api& wgpu = api();
  const QuietDeviceSelection quiet;
  static WGPUInstance instance = wgpu.CreateInstance(&descriptor);
  if (instance == nullptr) return {};
  std::vector<WGPUAdapter> handles(wgpu.InstanceEnumerateAdapters(instance, nullptr, nullptr));
  if (handles.empty()) return {};
  handles.resize(wgpu.InstanceEnumerateAdapters(instance, nullptr, handles.data()));
  pthread_atfork(nullptr, nullptr, [] { driver_gone = true; });
  std::atexit([] { driver_gone = true; });

  std::vector<Adapter> found;
  for (WGPUAdapter handle : handles) {
    Adapter adapter = inspect(handle);
    if (adapter.limits.maxComputeWorkgroupSizeX < kWorkgroupThreads) continue;
    found.push_back(std::move(adapter));
  }
  std::ranges::stable_sort(found, {}, [](const Adapter& each) { return each.hardware.kind; });
  return found;
}

const char* api_name(WGPUBackendType type) {
  if (type == WGPUBackendType_Metal) return "Metal";
  return type == WGPUBackendType_Vulkan ? "Vulkan" : "D3D12";
}

}  // namespace

bool driver_is_gone() { return driver_gone.load(std::memory_order_relaxed); }

const std::vector<Adapter>& adapters() {
  static const auto& found = *new std::vector<Adapter>(find_adapters());
  if (found.empty()) {
    fail<BackendUnavailable>("webgpu",
                             "no adapter was found; install your GPU's Vulkan driver and loader "
                             "(on Debian, mesa-vulkan-drivers or nvidia-vulkan-icd)");
  }
  return found;
}

std::string describe(const Adapter& adapter) {
  const Hardware& hardware = adapter.hardware;
  return concat(adapter.name, hardware.kind == AdapterKind::Software ? " (software)" : "", " on ",
                api_name(adapter.api), ", driver ", adapter.driver, "; limits: buffer ",
                hardware.buffer_bytes >> 20, " MiB, binding ", hardware.binding_bytes >> 20,
                " MiB, ", hardware.storage_bindings, " bindings, workgroup memory ",
                hardware.workgroup_bytes >> 10, " KiB");
}

}  // namespace tenfuse::webgpu
