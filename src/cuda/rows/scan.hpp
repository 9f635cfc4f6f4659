#pragma once

#include <string>

#include "cuda/rows/lines.hpp"

namespace tenfuse::cuda {

std::string scan_source(DType dtype, bool product);

void launch_scan(Context& context, const ScanDesc& desc);

}  // namespace tenfuse::cuda
