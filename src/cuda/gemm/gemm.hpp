#pragma once

#include <memory>

#include "cuda/runtime/context.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse::cuda {

/// The newest family that TENFUSE_CUDA_ARCH allows, read once. Throws InvalidArgument.
ArchSku arch_ceiling();

/// `Backend::gemm`. Throws InvalidArgument if a pinned architecture cannot serve the problem.
void launch_gemm(Context& context, const GemmDesc& desc);

void launch_grouped_gemm(Context& context, const GroupedGemmDesc& desc);
void launch_implicit_gemm(Context& context, const ImplicitGemmDesc& desc);

/// `Backend::has_gemm_pair`, which compiles the kernel if there is one.
bool takes_gemm_pair(Context& context, const GemmPairDesc& desc);
void launch_gemm_pair(Context& context, const GemmPairDesc& desc);

/// `Backend::prepare_gemm`. The kernel is compiled on the first run. A constant B is not packed: a
/// recorded graph keeps alive only the memory of the descriptor's views.
std::unique_ptr<PreparedGemm> prepare_gemm(Context& context, const GemmDesc& desc);

/// `Backend::measure_peak_flops`, with the instruction that a large GEMM of `dtype` would use.
double measure_peak_flops(Context& context, DType dtype);

}  // namespace tenfuse::cuda
