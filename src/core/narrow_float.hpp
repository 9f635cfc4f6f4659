#pragma once

#include <cstdint>

#include "tenfuse/dtype.hpp"

namespace tenfuse {

/// The bits of `value` as float16, bfloat16 or an FP8 type, rounded to the nearest even. What is
/// too large becomes infinity, or ±448 in float8_e4m3fn, which has none.
uint32_t encode_narrow_float(float value, DType dtype);
float decode_narrow_float(uint32_t bits, DType dtype);

}  // namespace tenfuse
