#pragma once

#include "cpu/gemm/select.hpp"
#include "tenfuse/descriptors.hpp"

namespace tenfuse::cpu {

/// Route::Lanes: vectors run along the last batch axis, so no lane is idle however small a GEMM.
void multiply_in_lanes(const GemmDesc& desc, const Method& method);

}  // namespace tenfuse::cpu
