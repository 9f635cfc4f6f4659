#include "support/formats.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace tenfuse::reference {
namespace {

constexpr double kInfinite = std::numeric_limits<double>::infinity();

struct Format {
  int exponent_bits;
  int fraction_bits;
  /// Without one, only the pattern of all ones is NaN.
  bool has_infinity = true;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  int magnitude_bits() const { return exponent_bits + fraction_bits; }
  uint32_t nan() const { return (1U << magnitude_bits()) - 1; }
  uint32_t infinity() const { return ((1U << exponent_bits) - 1) << fraction_bits; }
  uint32_t overflow() const { return has_infinity ? infinity() : nan() - 1; }
};

const Format& format_of(DType dtype) {
  // In the order of DType.
  static constexpr Format kFormats[] = {{11, 52}, {8, 23}, {5, 10}, {8, 7}, {4, 3, false}, {5, 2}};
  return kFormats[static_cast<size_t>(dtype)];
}

double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

uint32_t narrow_bits(double value, const Format& format) {
  const uint32_t sign = std::signbit(value) ? 1U << format.magnitude_bits() : 0;
  if (std::isnan(value)) return format.nan();
  if (std::isinf(value)) return sign | format.overflow();
  const double magnitude = std::abs(value);
  const int exponent = std::max(static_cast<int>(std::bit_cast<uint64_t>(magnitude) >> 52) - 1023,
                                1 - format.bias());
  const auto steps =
      static_cast<uint32_t>(std::rint(magnitude * power_of_two(format.fraction_bits - exponent)));
  // The leading bit of `steps` carries into the exponent field.
  const uint32_t bits = ((exponent + format.bias() - 1) << format.fraction_bits) + steps;
  return sign | std::min(bits, format.overflow());
}

double narrow_value(uint32_t bits, const Format& format) {
  const double sign = bits >> format.magnitude_bits() != 0 ? -1 : 1;
  bits &= format.nan();
  if (bits > format.overflow()) return std::nan("");
  if (format.has_infinity && bits == format.infinity()) return sign * kInfinite;
  const int field = std::max(static_cast<int>(bits >> format.fraction_bits), 1);
  const uint32_t steps = bits - ((field - 1) << format.fraction_bits);
  return sign * steps * power_of_two(field - format.bias() - format.fraction_bits);
}

int64_t saturated(double value, int bits) {
  if (std::isnan(value)) return 0;
  const double limit = power_of_two(bits - 1);
  if (value >= limit) return std::numeric_limits<int64_t>::max() >> (64 - bits);
  return static_cast<int64_t>(std::max(value, -limit));
}

template <class T>
void write(std::byte* element, T value) {
  std::memcpy(element, &value, sizeof(T));
}

template <class T>
T read(const std::byte* element) {
  T value;
  std::memcpy(&value, element, sizeof(T));
  return value;
}

void encode_integer(int64_t value, DType dtype, std::byte* element) {
  if (dtype == DType::Int64) return write(element, value);
  if (dtype == DType::Int32) return write(element, static_cast<int32_t>(value));
  write(element, static_cast<uint8_t>(value));
}

}  // namespace

double epsilon(DType dtype) {
  return is_floating(dtype) ? power_of_two(-format_of(dtype).fraction_bits) : 0;
}

double underflow(DType dtype) {
  if (!is_floating(dtype)) return 0;
  const double smallest_normal = power_of_two(1 - format_of(dtype).bias());
  return format_of(dtype).exponent_bits >= 8 ? smallest_normal
                                             : smallest_normal * epsilon(dtype) / 2;
}

double convert(double value, DType to, DType from) {
  std::byte element[8];
  if (is_integer(from) && is_integer(to)) {
    encode_integer(saturated(value, 64), to, element);
  } else {
    encode(value, to, element);
  }
  return decode(element, to);
}

void encode(double value, DType dtype, std::byte* element) {
  if (dtype == DType::Bool) return write(element, value != 0);
  if (is_integer(dtype)) {
    return encode_integer(saturated(value, dtype == DType::Int64 ? 64 : 32), dtype, element);
  }
  if (dtype == DType::Float64) return write(element, value);
  const auto single = static_cast<float>(value);
  if (dtype == DType::Float32) return write(element, single);
  const uint32_t bits = narrow_bits(single, format_of(dtype));
  if (itemsize(dtype) == 2) return write(element, static_cast<uint16_t>(bits));
  write(element, static_cast<uint8_t>(bits));
}

double decode(const std::byte* element, DType dtype) {
  switch (dtype) {
    case DType::Float64:
      return read<double>(element);
    case DType::Float32:
      return read<float>(element);
    case DType::Float16:
    case DType::BFloat16:
      return narrow_value(read<uint16_t>(element), format_of(dtype));
    case DType::Float8E4M3FN:
    case DType::Float8E5M2:
      return narrow_value(read<uint8_t>(element), format_of(dtype));
    case DType::Int64:
      return static_cast<double>(read<int64_t>(element));
    case DType::Int32:
      return read<int32_t>(element);
    case DType::Int8:
      return read<int8_t>(element);
    case DType::UInt8:
    case DType::Bool:
      break;
  }
  return read<uint8_t>(element);
}

}  // namespace tenfuse::reference
