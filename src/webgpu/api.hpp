#pragma once

#include <wgpu.h>

#include <memory>
#include <string>
#include <string_view>
#include <type_traits>

namespace tenfuse::webgpu {

#define TENFUSE_WGPU_FUNCTIONS(X)         \
  X(AdapterGetInfo)                       \
  X(AdapterGetLimits)                     \
  X(AdapterInfoFreeMembers)               \
  X(AdapterRequestDevice)                 \
  X(BindGroupLayoutRelease)               \
  X(BindGroupRelease)                     \
  X(BufferGetConstMappedRange)            \
  X(BufferMapAsync)                       \
  X(BufferRelease)                        \
  X(BufferUnmap)                          \
  X(CommandBufferRelease)                 \
  X(CommandEncoderBeginComputePass)       \
  X(CommandEncoderCopyBufferToBuffer)     \
  X(CommandEncoderFinish)                 \
  X(CommandEncoderRelease)                \
  X(ComputePassEncoderDispatchWorkgroups) \
  X(ComputePassEncoderEnd)                \
  X(ComputePassEncoderRelease)            \
  X(ComputePassEncoderSetBindGroup)       \
  X(ComputePassEncoderSetPipeline)        \
  X(ComputePipelineRelease)               \
  X(CreateInstance)                       \
  X(DeviceCreateBindGroup)                \
  X(DeviceCreateBindGroupLayout)          \
  X(DeviceCreateBuffer)                   \
  X(DeviceCreateCommandEncoder)           \
  X(DeviceCreateComputePipeline)          \
  X(DeviceCreatePipelineLayout)           \
  X(DeviceCreateShaderModule)             \
  X(DeviceDestroy)                        \
  X(DeviceGetQueue)                       \
  X(DevicePoll)                           \
  X(InstanceEnumerateAdapters)            \
  X(PipelineLayoutRelease)                \
  X(QueueSubmitForIndex)                  \
  X(QueueWriteBuffer)                     \
  X(ShaderModuleRelease)

/// The entry points of wgpu-native, without their `wgpu` prefix.
struct Api {
  // NOLINTNEXTLINE(bugprone-macro-parentheses)
#define TENFUSE_DECLARE(name) decltype(&wgpu##name) name = nullptr;
  TENFUSE_WGPU_FUNCTIONS(TENFUSE_DECLARE)
#undef TENFUSE_DECLARE
};

/// Opens `file`, and checks its version. Throws BackendUnavailable.
Api open_api(const std::string& file);
/// Finds and opens the library on first use. Throws BackendUnavailable.
const Api& api();

/// Whether the driver must be left alone: in a child of `fork`, which has none of its threads, and
/// once the process is exiting.
bool driver_is_gone();

/// Owns one reference to a WebGPU object, which the entry point `Release` gives up.
template <auto Release>
struct Releaser {
  void operator()(auto* object) const {
    if (!driver_is_gone()) (api().*Release)(object);
  }
};
template <class Handle, auto Release>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releaser<Release>>;

using OwnedBuffer = Owned<WGPUBuffer, &Api::BufferRelease>;

inline std::string_view to_text(WGPUStringView text) {
  if (text.data == nullptr) return {};
  return text.length == WGPU_STRLEN ? text.data : std::string_view(text.data, text.length);
}

inline WGPUStringView from_text(std::string_view text) { return {text.data(), text.size()}; }

}  // namespace tenfuse::webgpu
