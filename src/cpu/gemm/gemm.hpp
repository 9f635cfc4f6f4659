#pragma once

#include <memory>

#include "cpu/gemm/loader.hpp"
#include "cpu/gemm/select.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse::cpu {

/// The kernels of this processor.
Machine machine_for(DType dtype);

void gemm(const GemmDesc& desc);
/// The view of the operand that `loader` makes gives only its shape.
void gemm(const GemmDesc& desc, const Loader& loader);
std::unique_ptr<PreparedGemm> prepare_gemm(const GemmDesc& desc, bool constant_b);
/// Of the instruction that a large GEMM of `dtype` uses, on all threads.
double measure_peak_flops(DType dtype);

}  // namespace tenfuse::cpu
