#pragma once

#include "webgpu/runner.hpp"

namespace tenfuse::webgpu {

/// If the program reads an accumulator, that is of type `accumulator`, and is the element of
/// `product`, or 0 without one.
void map(Runner& runner, const MapDesc& desc, DType accumulator = DType::Float32,
         const View* product = nullptr);

}  // namespace tenfuse::webgpu
