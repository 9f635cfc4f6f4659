#pragma once

#include <string>
#include <vector>

#include "webgpu/gpu.hpp"

namespace tenfuse::webgpu {

/// A compiled kernel. Binding 0 holds its arguments, and storage buffers follow.
struct Pipeline {
  Owned<WGPUBindGroupLayout, &Api::BindGroupLayoutRelease> layout;
  Owned<WGPUComputePipeline, &Api::ComputePipelineRelease> kernel;
};

/// `writable` has an entry for each storage buffer. Throws InvalidArgument with the compiler's
/// message.
Pipeline compile(const Gpu& gpu, const std::string& source, const std::vector<bool>& writable);

}  // namespace tenfuse::webgpu
