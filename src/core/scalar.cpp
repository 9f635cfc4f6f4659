#include "tenfuse/scalar.hpp"

#include <cmath>
#include <cstring>
#include <limits>
#include <ostream>

#include "core/narrow_float.hpp"

namespace tenfuse {
namespace {

template <class T>
T read(const void* element) {
  T value;
  std::memcpy(&value, element, sizeof(T));
  return value;
}

template <class T>
void write(void* element, T value) {
  std::memcpy(element, &value, sizeof(T));
}

template <class Integer>
Integer truncate_saturating(double value) {
  using Limits = std::numeric_limits<Integer>;
  if (std::isnan(value)) return 0;
  if (value >= static_cast<double>(Limits::max())) return Limits::max();
  if (value <= static_cast<double>(Limits::min())) return Limits::min();
  return static_cast<Integer>(value);
}

}  // namespace

int64_t Scalar::to_int64() const {
  return is_floating(dtype_) ? truncate_saturating<int64_t>(real_) : integer_;
}

Scalar Scalar::load(const void* element, DType dtype) {
  switch (dtype) {
    case DType::Float64:
      return read<double>(element);
    case DType::Float32:
      return read<float>(element);
    case DType::Float16:
    case DType::BFloat16:
      return decode_narrow_float(read<uint16_t>(element), dtype);
    case DType::Float8E4M3FN:
    case DType::Float8E5M2:
      return decode_narrow_float(read<uint8_t>(element), dtype);
    case DType::Int64:
      return read<int64_t>(element);
    case DType::Int32:
      return read<int32_t>(element);
    case DType::Int8:
      return read<int8_t>(element);
    case DType::UInt8:
      return read<uint8_t>(element);
    case DType::Bool:
      break;
  }
  return read<uint8_t>(element) != 0;
}

void Scalar::store(void* element, DType dtype) const {
  const bool real = is_floating(dtype_);
  const auto as_float = [&] {
    return real ? static_cast<float>(real_) : static_cast<float>(integer_);
  };
  const auto as_int32 = [&] {
    return real ? truncate_saturating<int32_t>(real_) : static_cast<int32_t>(integer_);
  };
  switch (dtype) {
    case DType::Float64:
      return write(element, real_);
    case DType::Float32:
      return write(element, as_float());
    case DType::Float16:
    case DType::BFloat16:
      return write(element, static_cast<uint16_t>(encode_narrow_float(as_float(), dtype)));
    case DType::Float8E4M3FN:
    case DType::Float8E5M2:
      return write(element, static_cast<uint8_t>(encode_narrow_float(as_float(), dtype)));
    case DType::Int64:
      return write(element, to_int64());
    case DType::Int32:
      return write(element, as_int32());
    case DType::Int8:
    case DType::UInt8:
      return write(element, static_cast<uint8_t>(as_int32()));
    case DType::Bool:
      return write(element, static_cast<uint8_t>(real_ != 0));
  }
}

std::ostream& operator<<(std::ostream& stream, const Scalar& value) {
  if (value.dtype() == DType::Bool) return stream << (value.to_int64() != 0 ? "true" : "false");
  if (value.dtype() == DType::Int64) return stream << value.to_int64();
  return stream << value.to_double();
}

}  // namespace tenfuse
