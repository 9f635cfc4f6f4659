#pragma once

#include "tenfuse/ops/searching.hpp"

namespace tenfuse {

/// Where `x` is not zero, in row-major order. Waits for the device.
Tensor flat_nonzero(const Tensor& x);

/// `searchsorted` for each row of the matrix `values`, in that row of `entries`.
Tensor search_rows(const char* op, const Tensor& entries, const Tensor& values, SearchSide side);

}  // namespace tenfuse
