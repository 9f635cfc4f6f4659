#pragma once

#include <string>

#include "cuda/rows/lines.hpp"

namespace tenfuse::cuda {

std::string sort_source(DType dtype);
std::string radix_sort_source(DType dtype);

void launch_argsort(Context& context, const ArgsortDesc& desc);

}  // namespace tenfuse::cuda
