#pragma once

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// Where `x` is not zero, in row-major order. Waits for the device.
Tensor flat_nonzero(const Tensor& x);

}  // namespace tenfuse
