#include "webgpu/pipeline.hpp"

#include "core/counters.hpp"

namespace tenfuse::webgpu {
namespace {

WGPUBindGroupLayout create_layout(const Gpu& gpu, const std::vector<bool>& writable) {
  std::vector<WGPUBindGroupLayoutEntry> entries(writable.size() + 1);
  for (size_t binding = 0; binding < entries.size(); ++binding) {
    entries[binding].binding = static_cast<uint32_t>(binding);
    entries[binding].visibility = WGPUShaderStage_Compute;
    entries[binding].buffer.type = binding == 0            ? WGPUBufferBindingType_Uniform
                                   : writable[binding - 1] ? WGPUBufferBindingType_Storage
                                                           : WGPUBufferBindingType_ReadOnlyStorage;
  }
  WGPUBindGroupLayoutDescriptor descriptor{};
  descriptor.entryCount = entries.size();
  descriptor.entries = entries.data();
  return api().DeviceCreateBindGroupLayout(gpu.handle(), &descriptor);
}

WGPUShaderModule create_module(const Gpu& gpu, const std::string& source) {
  const WGPUShaderSourceWGSL wgsl{{nullptr, WGPUSType_ShaderSourceWGSL}, from_text(source)};
  const WGPUShaderModuleDescriptor descriptor{&wgsl.chain, {}};
  return api().DeviceCreateShaderModule(gpu.handle(), &descriptor);
}

}  // namespace

Pipeline compile(const Gpu& gpu, const std::string& source, const std::vector<bool>& writable) {
  Pipeline pipeline;
  pipeline.layout.reset(create_layout(gpu, writable));
  WGPUBindGroupLayout group = pipeline.layout.get();
  const WGPUPipelineLayoutDescriptor groups{nullptr, {}, 1, &group};
  const Owned<WGPUPipelineLayout, &Api::PipelineLayoutRelease> layout(
      api().DeviceCreatePipelineLayout(gpu.handle(), &groups));
  const Owned<WGPUShaderModule, &Api::ShaderModuleRelease> shader(create_module(gpu, source));
  gpu.check();

  WGPUComputePipelineDescriptor descriptor{};
  descriptor.layout = layout.get();
  descriptor.compute.module = shader.get();
  descriptor.compute.entryPoint = from_text("main");
  pipeline.kernel.reset(api().DeviceCreateComputePipeline(gpu.handle(), &descriptor));
  gpu.check();
  ++counters.compiles;
  return pipeline;
}

}  // namespace tenfuse::webgpu
