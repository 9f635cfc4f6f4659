#pragma once

#include "webgpu/gemm_select.hpp"
#include "webgpu/runner.hpp"

namespace tenfuse::webgpu {

GemmProblem problem_of(const GemmDesc& desc, const Hardware& hardware);
void gemm(Runner& runner, const GemmDesc& desc, const GemmKernel& kernel);

}  // namespace tenfuse::webgpu
