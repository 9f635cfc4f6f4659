#include "core/narrow_float.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace tenfuse {
namespace {

struct Format {
  int exponent_bits;
  int mantissa_bits;
  bool has_infinity;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint32_t sign_bit() const { return 1U << (exponent_bits + mantissa_bits); }
  uint32_t nan() const { return sign_bit() - 1; }
  /// Infinity, or the largest finite value where there is none.
  uint32_t largest() const { return has_infinity ? sign_bit() - (1U << mantissa_bits) : nan() - 1; }
};

Format format_of(DType dtype) {
  if (dtype == DType::Float16) return {5, 10, true};
  if (dtype == DType::BFloat16) return {8, 7, true};
  if (dtype == DType::Float8E5M2) return {5, 2, true};
  return {4, 3, false};
}

}  // namespace

uint32_t encode_narrow_float(float value, DType dtype) {
  const Format format = format_of(dtype);
  const uint32_t sign = std::signbit(value) ? format.sign_bit() : 0;
  if (std::isnan(value)) return sign | format.nan();
  if (std::isinf(value)) return sign | format.largest();
  if (value == 0) return sign;
  // The significand's leading one, and a carry out of its rounding, add into the exponent field.
  const int exponent = std::max(std::ilogb(value), 1 - format.bias());
  const auto significand = static_cast<uint32_t>(
      std::nearbyint(std::ldexp(double{std::fabs(value)}, format.mantissa_bits - exponent)));
  const auto field = static_cast<uint32_t>(exponent + format.bias() - 1);
  return sign | std::min((field << format.mantissa_bits) + significand, format.largest());
}

float decode_narrow_float(uint32_t bits, DType dtype) {
  const Format format = format_of(dtype);
  const uint32_t magnitude = bits & format.nan();
  const float sign = (bits & format.sign_bit()) != 0 ? -1 : 1;
  if (magnitude > format.largest()) return std::numeric_limits<float>::quiet_NaN();
  if (magnitude == format.largest() && format.has_infinity) {
    return sign * std::numeric_limits<float>::infinity();
  }
  const int field = std::max(static_cast<int>(magnitude >> format.mantissa_bits), 1);
  const uint32_t significand =
      magnitude - (static_cast<uint32_t>(field - 1) << format.mantissa_bits);
  return sign *
         std::ldexp(static_cast<float>(significand), field - format.bias() - format.mantissa_bits);
}

}  // namespace tenfuse
