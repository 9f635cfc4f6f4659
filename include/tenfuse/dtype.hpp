#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <string_view>

#include "tenfuse/export.hpp"

namespace tenfuse {

/// The type of a tensor's elements.
enum class DType : uint8_t {
  Float64,
  Float32,
  Float16,
  BFloat16,
  Float8E4M3FN,
  Float8E5M2,
  Int64,
  Int32,
  Int8,
  UInt8,
  Bool,
};

inline constexpr std::array kAllDTypes = {DType::Float64,  DType::Float32,      DType::Float16,
                                          DType::BFloat16, DType::Float8E4M3FN, DType::Float8E5M2,
                                          DType::Int64,    DType::Int32,        DType::Int8,
                                          DType::UInt8,    DType::Bool};

/// Bytes per element.
constexpr int64_t itemsize(DType dtype) {
  switch (dtype) {
    case DType::Float64:
    case DType::Int64:
      return 8;
    case DType::Float32:
    case DType::Int32:
      return 4;
    case DType::Float16:
    case DType::BFloat16:
      return 2;
    case DType::Float8E4M3FN:
    case DType::Float8E5M2:
    case DType::Int8:
    case DType::UInt8:
    case DType::Bool:
      break;
  }
  return 1;
}

constexpr bool is_floating(DType dtype) { return dtype <= DType::Float8E5M2; }
constexpr bool is_integer(DType dtype) { return !is_floating(dtype) && dtype != DType::Bool; }

/// The type that arithmetic on `dtype` runs in, sums and products included: float64, float32,
/// int64 or int32.
constexpr DType compute_type(DType dtype) {
  if (itemsize(dtype) == 8) return dtype;
  return is_floating(dtype) ? DType::Float32 : DType::Int32;
}

/// "float32", "bfloat16", "float8_e4m3fn", ...
TENFUSE_API std::string_view name(DType dtype);
/// The inverse of `name`. Throws InvalidArgument.
TENFUSE_API DType parse_dtype(std::string_view text);
/// The dtype of `a + b`, by PyTorch's rules.
TENFUSE_API DType promote_types(DType a, DType b);
TENFUSE_API std::ostream& operator<<(std::ostream& stream, DType dtype);

/// A C++ type that is also a dtype.
template <class T>
concept Element = std::same_as<T, double> || std::same_as<T, float> || std::same_as<T, int64_t> ||
    std::same_as<T, int32_t> || std::same_as<T, int8_t> || std::same_as<T, uint8_t> ||
    std::same_as<T, bool>;

template <Element T>
inline constexpr DType dtype_of = std::same_as<T, double>    ? DType::Float64
                                  : std::same_as<T, float>   ? DType::Float32
                                  : std::same_as<T, int64_t> ? DType::Int64
                                  : std::same_as<T, int32_t> ? DType::Int32
                                  : std::same_as<T, int8_t>  ? DType::Int8
                                  : std::same_as<T, uint8_t> ? DType::UInt8
                                                             : DType::Bool;

}  // namespace tenfuse
