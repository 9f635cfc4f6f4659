#pragma once

#include "tenfuse/backend.hpp"
#include "webgpu/gemm_select.hpp"
#include "webgpu/runner.hpp"

namespace tenfuse::webgpu {

GemmProblem problem_of(const GemmDesc& desc, const Hardware& hardware);
void gemm(Runner& runner, const GemmDesc& desc, const GemmKernel& kernel);
/// `Backend::grouped_gemm` of the backend that has `runner`.
void grouped_gemm(Backend& backend, Runner& runner, const GroupedGemmDesc& desc);

}  // namespace tenfuse::webgpu
