#pragma once

// A GEMM as dot products of the rows of `a` with the blocks of `b`, which are read where they lie.

#include "tenfuse/descriptors.hpp"

namespace tenfuse::cpu {

/// Whether the blocks of `b` lie along k, and `a` has few rows or may be rounded to 8 bits.
bool takes_block_dots(const GemmDesc& desc);
void multiply_by_block_dots(const GemmDesc& desc);

}  // namespace tenfuse::cpu
