#pragma once

#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <type_traits>

#include "tenfuse/dtype.hpp"

namespace tenfuse {

template <class T>
concept Number = std::is_arithmetic_v<T>;

/// A host number: a bool, an exact integer or a double. Like a Python number, it takes on the
/// dtype of the tensor beside it unless it is of a higher kind.
class TENFUSE_API Scalar {
 public:
  constexpr Scalar() = default;
  template <std::floating_point T>
  constexpr Scalar(T value) : real_(static_cast<double>(value)), dtype_(DType::Float64) {}
  template <std::integral T>
  constexpr Scalar(T value)
      : real_(static_cast<double>(value)),
        integer_(static_cast<int64_t>(value)),
        dtype_(std::same_as<T, bool> ? DType::Bool : DType::Int64) {}

  /// Float64, Int64 or Bool.
  constexpr DType dtype() const { return dtype_; }
  constexpr double to_double() const { return real_; }
  /// A real number is truncated and saturates; NaN gives 0.
  int64_t to_int64() const;

  /// Reads one element of `dtype` at any alignment.
  static Scalar load(const void* element, DType dtype);
  /// Writes one element of `dtype`, converted as `astype` does.
  void store(void* element, DType dtype) const;

 private:
  double real_ = 0;
  int64_t integer_ = 0;
  DType dtype_ = DType::Int64;
};

TENFUSE_API std::ostream& operator<<(std::ostream& stream, const Scalar& value);

}  // namespace tenfuse
