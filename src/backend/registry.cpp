#include <algorithm>
#include <mutex>
#include <set>

#include "backend/provider.hpp"
#include "core/append_only_list.hpp"
#include "core/fail.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse {
namespace {

struct Entry {
  Device device;
  std::shared_ptr<Backend> backend;
};

// Never destroyed: a tensor in a static variable may be freed after `main` has returned.
AppendOnlyList<Entry>& entries() {
  static auto* const list = new AppendOnlyList<Entry>;
  return *list;
}

Backend* find_backend(Device device) {
  const Entry* entry = entries().find([&](const Entry& each) { return each.device == device; });
  return entry != nullptr ? entry->backend.get() : nullptr;
}

Backend& start_backend(Device device) {
  const std::span<const Provider> providers = builtin_providers();
  const auto provider = std::ranges::find(providers, device.type(), &Provider::type);
  if (provider == providers.end()) {
    fail<BackendUnavailable>(to_string(device), "it has no backend; see register_backend");
  }
  // A lock for each kind, so that the CPU does not wait for a GPU's slow start.
  static std::array<std::mutex, static_cast<size_t>(DeviceType::Custom)> mutexes;
  const std::lock_guard lock(mutexes.at(static_cast<size_t>(device.type())));
  if (Backend* started = find_backend(device)) return *started;
  const int count = provider->device_count();
  if (device.index() >= count) {
    fail<BackendUnavailable>(to_string(device), "no such device; the last is ",
                             Device(device.type(), count - 1));
  }
  return *entries().add({device, provider->start(device.index())}).backend;
}

/// The devices of one kind; none if it is unavailable.
std::vector<Device> devices_of(const Provider& provider) {
  std::vector<Device> devices;
  try {
    const int count = provider.device_count();
    for (int index = 0; index < count; ++index) devices.emplace_back(provider.type, index);
  } catch (const BackendUnavailable&) {
    return {};
  }
  return devices;
}

DeviceReport report_on(Device device) {
  try {
    return {device, true, backend_for(device).description()};
  } catch (const Error& error) {
    return {device, false, error.what()};
  }
}

}  // namespace

void register_backend(Device device, std::shared_ptr<Backend> backend) {
  if (backend == nullptr) fail<InvalidArgument>("register_backend", "the backend is null");
  entries().add({device, std::move(backend)});
}

Backend& backend_for(Device device) {
  Backend* found = find_backend(device);
  return found != nullptr ? *found : start_backend(device);
}

std::vector<Device> registered_devices() {
  std::set<Device> devices;
  entries().find([&](const Entry& entry) {
    devices.insert(entry.device);
    return false;
  });
  for (const Provider& provider : builtin_providers()) {
    for (const Device device : devices_of(provider)) devices.insert(device);
  }
  return {devices.begin(), devices.end()};
}

std::vector<DeviceReport> device_reports() {
  const std::vector<Device> usable = registered_devices();
  std::set<Device> devices(usable.begin(), usable.end());
  devices.insert({DeviceType::Cuda, DeviceType::WebGpu});
  std::vector<DeviceReport> reports;
  reports.reserve(devices.size());
  for (const Device device : devices) reports.push_back(report_on(device));
  return reports;
}

Device best_device() {
  for (const Device device : {Device(DeviceType::Cuda), Device(DeviceType::WebGpu)}) {
    if (report_on(device).available && !backend_for(device).is_emulated()) return device;
  }
  return {};
}

}  // namespace tenfuse
