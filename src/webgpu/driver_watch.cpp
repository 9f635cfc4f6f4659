// wgpu-native finds every Vulkan function by way of one `dlsym`, which is answered here.

#include "webgpu/driver_watch.hpp"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

namespace tenfuse::webgpu {
namespace {

using Lookup = void* (*)(void* owner, const char* name);

thread_local int* watched_failure = nullptr;

std::atomic<Lookup> real_instance_lookup;
std::atomic<Lookup> real_device_lookup;
std::atomic<void*> vulkan_instance;

int reported(int result) {
  if (result >= 0 || watched_failure == nullptr) return result;
  if (*watched_failure == 0) *watched_failure = result;
  return 0;
}

/// The loader's own entry points, which serve every device.
enum Entry { kSubmit, kWaitForSemaphores, kReadSemaphore, kWaitForFences, kReadFence, kEntries };
std::array<std::atomic<void*>, kEntries> real_entries;

template <Entry kEntry, class... Arguments>
int forward(Arguments... arguments) {
  return reported(
      reinterpret_cast<int (*)(Arguments...)>(real_entries[kEntry].load())(arguments...));
}

// A lost device's work counts as finished. The library would take anything less for a timeout.
int read_semaphore(void* device, uint64_t semaphore, uint64_t* value) {
  constexpr int kDeviceLost = -4;
  *value = 0;
  const int result = forward<kReadSemaphore>(device, semaphore, value);
  if (watched_failure != nullptr && *watched_failure == kDeviceLost) *value = UINT64_MAX;
  return result;
}

void* device_lookup(void* device, const char* name) {
  void* found = real_device_lookup.load()(device, name);
  std::string_view core_name = name;
  if (core_name.ends_with("KHR")) core_name.remove_suffix(3);
  const auto offer = [&](std::string_view wanted, Entry entry, auto* replacement) {
    if (found == nullptr || core_name != wanted) return;
    void* real = real_instance_lookup.load()(vulkan_instance, name);
    if (real == nullptr) return;
    real_entries[entry] = real;
    found = reinterpret_cast<void*>(replacement);
  };
  using Structures = const void*;
  offer("vkQueueSubmit", kSubmit, forward<kSubmit, void*, uint32_t, Structures, uint64_t>);
  offer("vkWaitSemaphores", kWaitForSemaphores,
        forward<kWaitForSemaphores, void*, Structures, uint64_t>);
  offer("vkGetSemaphoreCounterValue", kReadSemaphore, read_semaphore);
  offer("vkWaitForFences", kWaitForFences,
        forward<kWaitForFences, void*, uint32_t, Structures, uint32_t, uint64_t>);
  offer("vkGetFenceStatus", kReadFence, forward<kReadFence, void*, uint64_t>);
  return found;
}

void* instance_lookup(void* instance, const char* name) {
  void* found = real_instance_lookup.load()(instance, name);
  if (found == nullptr || std::string_view(name) != "vkGetDeviceProcAddr") return found;
  vulkan_instance = instance;
  real_device_lookup = reinterpret_cast<Lookup>(found);
  return reinterpret_cast<void*>(device_lookup);
}

void* symbol_lookup(void* library, const char* name) {
  void* found = dlsym(library, name);
  if (found == nullptr || std::string_view(name) != "vkGetInstanceProcAddr") return found;
  real_instance_lookup = reinterpret_cast<Lookup>(found);
  return reinterpret_cast<void*>(instance_lookup);
}

}  // namespace

void DriverWatch::install(const platform::SharedLibrary& wgpu) {
  wgpu.replace_import("dlsym", reinterpret_cast<void*>(symbol_lookup));
}

DriverWatch::DriverWatch() { watched_failure = &failure_; }
DriverWatch::~DriverWatch() { watched_failure = nullptr; }

}  // namespace tenfuse::webgpu
