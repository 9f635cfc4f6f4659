#pragma once

#include <wgpu.h>

#include <memory>
#include <string>
#include <string_view>
#include <type_traits>

#include "platform/shared_library.hpp"

namespace tenfuse::webgpu {

#define ENTRY(name) TENFUSE_ENTRY_POINT("wgpu" #name, name, decltype(wgpu##name))

/// The entry points of wgpu-native, without their `wgpu` prefix.
struct Api {
  platform::EntryPoints entry_points;

  ENTRY(AdapterGetInfo);
  ENTRY(AdapterGetLimits);
  ENTRY(AdapterInfoFreeMembers);
  ENTRY(AdapterRequestDevice);
  ENTRY(BindGroupLayoutRelease);
  ENTRY(BindGroupRelease);
  ENTRY(BufferGetConstMappedRange);
  ENTRY(BufferMapAsync);
  ENTRY(BufferRelease);
  ENTRY(BufferUnmap);
  ENTRY(CommandBufferRelease);
  ENTRY(CommandEncoderBeginComputePass);
  ENTRY(CommandEncoderCopyBufferToBuffer);
  ENTRY(CommandEncoderFinish);
  ENTRY(CommandEncoderRelease);
  ENTRY(ComputePassEncoderDispatchWorkgroups);
  ENTRY(ComputePassEncoderEnd);
  ENTRY(ComputePassEncoderRelease);
  ENTRY(ComputePassEncoderSetBindGroup);
  ENTRY(ComputePassEncoderSetPipeline);
  ENTRY(ComputePipelineRelease);
  ENTRY(CreateInstance);
  ENTRY(DeviceCreateBindGroup);
  ENTRY(DeviceCreateBindGroupLayout);
  ENTRY(DeviceCreateBuffer);
  ENTRY(DeviceCreateCommandEncoder);
  ENTRY(DeviceCreateComputePipeline);
  ENTRY(DeviceCreatePipelineLayout);
  ENTRY(DeviceCreateShaderModule);
  ENTRY(DeviceDestroy);
  ENTRY(DeviceGetQueue);
  ENTRY(DevicePoll);
  ENTRY(InstanceEnumerateAdapters);
  ENTRY(PipelineLayoutRelease);
  ENTRY(QueueSubmitForIndex);
  ENTRY(QueueWriteBuffer);
  ENTRY(ShaderModuleRelease);
};

#undef ENTRY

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
