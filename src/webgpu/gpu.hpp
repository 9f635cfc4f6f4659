#pragma once

#include <atomic>
#include <mutex>
#include <string>

#include "webgpu/adapter.hpp"

namespace tenfuse::webgpu {

/// An open WebGPU device, which turns what it reports into typed errors. It is never closed.
///
/// wgpu-native aborts on an error that no callback takes, and when it is handed a failed object to
/// submit or map. So every call that can fail is followed by `check`.
class Gpu {
 public:
  /// `name` is for messages: "webgpu:0". Throws BackendUnavailable.
  Gpu(const Adapter& adapter, std::string name);

  WGPUDevice handle() const { return device_; }
  const std::string& name() const { return name_; }

  /// Throws for what this thread's calls have reported since the last check: OutOfMemory, or
  /// InvalidArgument for a validation error. Throws BackendUnavailable ever after a loss.
  void check() const;
  /// Gives the device up.
  void lose(std::string_view reason);

  /// These two lose the device if the driver fails them.
  WGPUSubmissionIndex submit(WGPUQueue queue, WGPUCommandBuffer commands);
  /// For one submission, or with null for all.
  void wait(const WGPUSubmissionIndex* submission);

  /// Throws OutOfMemory.
  OwnedBuffer create_buffer(int64_t bytes, WGPUBufferUsage usage) const;

 private:
  void check_driver(int failure);

  std::string name_;
  WGPUDevice device_ = nullptr;
  std::once_flag first_loss_;
  std::string loss_reason_;
  std::atomic<bool> lost_ = false;
};

}  // namespace tenfuse::webgpu
