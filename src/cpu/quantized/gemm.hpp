#pragma once

#include "tenfuse/descriptors.hpp"

namespace tenfuse::cpu {

/// A GEMM whose `b` has blocks, and whose k is not 0.
void quantized_gemm(const GemmDesc& desc);

}  // namespace tenfuse::cpu
