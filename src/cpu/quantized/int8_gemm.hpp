#pragma once

#include "tenfuse/descriptors.hpp"

namespace tenfuse::cpu {

/// Whether `a` may and can be rounded to 8 bits: `b` has its blocks along k.
bool takes_int8_activations(const GemmDesc& desc);
/// Integer dot products of the rounded rows of `a` with the codes of `b`, where they lie. A row's
/// result never depends on the others.
void int8_gemm(const GemmDesc& desc);

}  // namespace tenfuse::cpu
