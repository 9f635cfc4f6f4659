#pragma once

#include <span>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// `concat`, with errors in the name of `op`.
Tensor join(const char* op, std::span<const Tensor> arrays, int64_t axis);

}  // namespace tenfuse
