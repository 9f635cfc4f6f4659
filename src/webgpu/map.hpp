#pragma once

#include "webgpu/runner.hpp"

namespace tenfuse::webgpu {

/// It also runs the epilogue of a GEMM that ran apart. That input, of type `accumulator`, is then
/// read like any other, or is 0 if its view has no storage.
void map(Runner& runner, const MapDesc& desc, DType accumulator = DType::Float32);

}  // namespace tenfuse::webgpu
