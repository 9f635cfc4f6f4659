#pragma once

// The number formats, written from their definitions and not with the library's conversions.

#include <cstddef>

#include "tenfuse/dtype.hpp"

namespace tenfuse::reference {

/// The gap above 1; 0 for an integer or a bool.
double epsilon(DType dtype);
/// The most that a result near zero may be off. A GPU may flush float32's subnormals.
double underflow(DType dtype);

/// What `astype(to)` makes of a `value` of dtype `from`.
double convert(double value, DType to, DType from = DType::Float64);

/// Writes `convert(value, dtype)`.
void encode(double value, DType dtype, std::byte* element);
double decode(const std::byte* element, DType dtype);

}  // namespace tenfuse::reference
