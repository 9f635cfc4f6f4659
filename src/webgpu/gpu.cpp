#include "webgpu/gpu.hpp"

#include <optional>
#include <utility>

#include "core/fail.hpp"
#include "webgpu/driver_watch.hpp"

namespace tenfuse::webgpu {
namespace {

struct Report {
  WGPUErrorType type;
  std::string message;
};

// wgpu-native reports an error from within the call that caused it. The first one is the cause of
// those that follow.
thread_local std::optional<Report> first_report;

// Version 27 calls most losses and failed allocations validation errors: only the text tells.
void on_error(const WGPUDevice*, WGPUErrorType type, WGPUStringView message, void* gpu, void*) {
  const std::string_view text = to_text(message);
  const auto says = [&](const char* words) { return text.find(words) != std::string_view::npos; };
  if (says("device is lost")) return static_cast<Gpu*>(gpu)->lose(text);
  if (says("Not enough memory")) type = WGPUErrorType_OutOfMemory;
  if (!first_report) first_report = Report{type, std::string(text)};
}

void on_loss(const WGPUDevice*, WGPUDeviceLostReason, WGPUStringView message, void* gpu, void*) {
  static_cast<Gpu*>(gpu)->lose(to_text(message));
}

void on_device(WGPURequestDeviceStatus status, WGPUDevice device, WGPUStringView message,
               void* result, void* reason) {
  if (status == WGPURequestDeviceStatus_Success) *static_cast<WGPUDevice*>(result) = device;
  *static_cast<std::string*>(reason) = to_text(message);
}

}  // namespace

Gpu::Gpu(const Adapter& adapter, std::string name) : name_(std::move(name)) {
  if (driver_is_gone()) check();
  WGPUDeviceDescriptor descriptor{};
  descriptor.requiredLimits = &adapter.limits;
  descriptor.deviceLostCallbackInfo = {nullptr, WGPUCallbackMode_AllowSpontaneous, on_loss, this,
                                       nullptr};
  descriptor.uncapturedErrorCallbackInfo = {nullptr, on_error, this, nullptr};
  std::string reason;
  // wgpu-native answers before it returns.
  api().AdapterRequestDevice(
      adapter.handle, &descriptor,
      {nullptr, WGPUCallbackMode_AllowSpontaneous, on_device, &device_, &reason});
  if (device_ == nullptr) {
    fail<BackendUnavailable>(name_, adapter.name, " could not be opened: ", reason);
  }
}

void Gpu::check() const {
  if (driver_is_gone()) {
    fail<BackendUnavailable>(name_, "WebGPU cannot be used in a child of fork, or during exit");
  }
  const std::optional<Report> report = std::exchange(first_report, std::nullopt);
  if (lost_.load(std::memory_order_acquire)) {
    fail<BackendUnavailable>(name_, "the device was lost, so restart the program: ", loss_reason_);
  }
  if (!report) return;
  if (report->type == WGPUErrorType_OutOfMemory) fail<OutOfMemory>(name_, report->message);
  fail<InvalidArgument>(name_, report->message);
}

void Gpu::lose(std::string_view reason) {
  std::call_once(first_loss_, [&] {
    loss_reason_ = reason;
    lost_.store(true, std::memory_order_release);
  });
}

WGPUSubmissionIndex Gpu::submit(WGPUQueue queue, WGPUCommandBuffer commands) {
  DriverWatch watch;
  const WGPUSubmissionIndex index = api().QueueSubmitForIndex(queue, 1, &commands);
  check_driver(watch.failure());
  return index;
}

void Gpu::wait(const WGPUSubmissionIndex* submission) {
  DriverWatch watch;
  api().DevicePoll(device_, true, submission);
  check_driver(watch.failure());
}

void Gpu::check_driver(int failure) {
  if (failure != 0) lose(concat("the Vulkan driver reported error ", failure));
  check();
}

OwnedBuffer Gpu::create_buffer(int64_t bytes, WGPUBufferUsage usage) const {
  WGPUBufferDescriptor descriptor{};
  descriptor.usage = usage;
  descriptor.size = bytes;
  OwnedBuffer buffer(api().DeviceCreateBuffer(device_, &descriptor));
  check();
  return buffer;
}

}  // namespace tenfuse::webgpu
