// Conversions between dtypes, equal to those of `Scalar::load` and `Scalar::store`. All but the
// half-precision ones are plain loops that the compiler vectorises.

#include <cmath>

#include "cpu/kernels/kernels.hpp"
#include "cpu/kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/conversion.cpp"
#include "hwy/foreach_target.h"

#include "cpu/kernels/pack-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {
namespace {

template <int kMantissaBits>
struct Float8 {
  static constexpr bool kHasInfinity = kMantissaBits == 2;
  static constexpr int kBias = (1 << (6 - kMantissaBits)) - 1;
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr int32_t kRebias = (127 - kBias) << 23;
  static constexpr int32_t kNan = 0x7F;
  /// Infinity, or the largest finite value where there is none.
  static constexpr int32_t kLargest = kHasInfinity ? 0x7C : 0x7E;
  static constexpr float kSmallestNormal = 1.f / (1 << (kBias - 1));
  static constexpr float kSmallest = kSmallestNormal / (1 << kMantissaBits);

  uint8_t bits;
};
using Float8E4M3FN = Float8<3>;
using Float8E5M2 = Float8<2>;

/// A byte of any value: a borrowed array need not keep to 0 and 1.
struct Bool {
  uint8_t bits;
};

template <class Format>
HWY_INLINE float decode_float8(int32_t bits) {
  const int32_t magnitude = bits & 0x7F;
  const int32_t normal = (magnitude << Format::kShift) + Format::kRebias;
  const auto subnormal =
      hwy::BitCastScalar<int32_t>(static_cast<float>(magnitude) * Format::kSmallest);
  int32_t wide = normal < Format::kRebias + (1 << 23) ? subnormal : normal;
  if (Format::kHasInfinity && magnitude == Format::kLargest) wide = 0x7F800000;
  if (magnitude > Format::kLargest) wide = 0x7FC00000;
  return hwy::BitCastScalar<float>(wide | (bits & 0x80) << 24);
}

template <class Format>
HWY_INLINE uint8_t encode_float8(float value) {
  const auto bits = hwy::BitCastScalar<uint32_t>(value);
  const auto magnitude = static_cast<int32_t>(bits & 0x7FFFFFFF);
  const int32_t half_to_even = (1 << (Format::kShift - 1)) - 1 + (magnitude >> Format::kShift & 1);
  const int32_t normal = (magnitude - Format::kRebias + half_to_even) >> Format::kShift;
  // Beside this number, a float32's last place is the smallest FP8 value.
  constexpr float kRounder = Format::kSmallest * 0x1p23f;
  const int32_t subnormal = hwy::BitCastScalar<int32_t>(std::abs(value) + kRounder) & 0xFF;
  int32_t narrow = std::abs(value) < Format::kSmallestNormal ? subnormal : normal;
  narrow = narrow < Format::kLargest ? narrow : Format::kLargest;
  if (magnitude > 0x7F800000) narrow = Format::kNan;
  return static_cast<uint8_t>(narrow | (bits >> 24 & 0x80));
}

template <class Integer, class Float>
HWY_INLINE Integer truncate_saturating(Float value) {
  using Limits = std::numeric_limits<Integer>;
  constexpr auto kLimit = -static_cast<Float>(Limits::min());
  const auto inside = static_cast<Integer>(std::abs(value) < kLimit ? value : 0);
  return value >= kLimit ? Limits::max() : value <= -kLimit ? Limits::min() : inside;
}

template <class To, class From>
HWY_INLINE To converted(From value) {
  if constexpr (std::is_same_v<From, Bool>) {
    return value.bits != 0 ? 1 : 0;
  } else if constexpr (std::is_same_v<To, Bool>) {
    return {static_cast<uint8_t>(value != 0)};
  } else if constexpr (std::is_class_v<From>) {
    return decode_float8<From>(value.bits);
  } else if constexpr (std::is_class_v<To>) {
    return {encode_float8<To>(value)};
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    return static_cast<To>(
        truncate_saturating<std::conditional_t<sizeof(To) == 8, int64_t, int32_t>>(value));
  } else {
    return static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse): int8 is a number.
  }
}

template <class From, class To>
void convert(const Matrix& result, const Arguments& arguments, Extent extent) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    const From* HWY_RESTRICT source = arguments[0]->row<From>(row);
    To* HWY_RESTRICT target = result.row<To>(row);
    int64_t done = 0;
    // AVX2 has no instruction for this, so the compiler would take a lane at a time.
    if constexpr (HWY_TARGET == HWY_AVX2 && std::is_same_v<From, float> &&
                  std::is_same_v<To, int64_t>) {
      for (; done + kLanes<To> <= extent.columns; done += kLanes<To>) {
        const auto values = hn::LoadU(hn::Rebind<From, Tag<To>>(), source + done);
        hn::StoreU(hn::PromoteTo(Tag<To>(), hn::IfThenZeroElse(hn::IsNaN(values), values)),
                   Tag<To>(), target + done);
      }
    }
    for (int64_t i = done; i < extent.columns; ++i) target[i] = converted<To>(source[i]);
  }
}

/// One of the types is float32, and the other has 16 bits.
template <class From, class To>
void convert_half(const Matrix& result, const Arguments& arguments, Extent extent) {
  using P = Pack<float, HWY_TARGET == HWY_SCALAR ? 1 : kChunk / kLanes<float>>;
  const int64_t whole = extent.columns / P::kSize * P::kSize;
  for (int64_t row = 0; row < extent.rows; ++row) {
    const From* source = arguments[0]->row<From>(row);
    To* target = result.row<To>(row);
    for (int64_t i = 0; i < whole; i += P::kSize) store(load<P>(source + i), target + i);
    if (whole == extent.columns) continue;
    const int64_t rest = extent.columns - whole;
    store_first(load_first<P>(source + whole, rest, 0), target + whole, rest);
  }
}

template <class From>
ElementwiseKernel from_compute_type(DType to) {
  switch (to) {
    case DType::Float64:
      return &convert<From, double>;
    case DType::Float32:
      return &convert<From, float>;
    case DType::Float16:
      return &convert_half<float, hwy::float16_t>;
    case DType::BFloat16:
      return &convert_half<float, hwy::bfloat16_t>;
    case DType::Float8E4M3FN:
      return &convert<float, Float8E4M3FN>;
    case DType::Float8E5M2:
      return &convert<float, Float8E5M2>;
    case DType::Int64:
      return &convert<From, int64_t>;
    case DType::Int32:
      return &convert<From, int32_t>;
    case DType::Int8:
    case DType::UInt8:
      return &convert<From, uint8_t>;
    case DType::Bool:
      break;
  }
  return &convert<From, Bool>;
}

ElementwiseKernel find_kernel(DType from, DType to) {
  switch (from) {
    case DType::Float64:
      return from_compute_type<double>(to);
    case DType::Float32:
      return from_compute_type<float>(to);
    case DType::Float16:
      return &convert_half<hwy::float16_t, float>;
    case DType::BFloat16:
      return &convert_half<hwy::bfloat16_t, float>;
    case DType::Float8E4M3FN:
      return &convert<Float8E4M3FN, float>;
    case DType::Float8E5M2:
      return &convert<Float8E5M2, float>;
    case DType::Int64:
      return from_compute_type<int64_t>(to);
    case DType::Int32:
      return from_compute_type<int32_t>(to);
    case DType::Int8:
      return &convert<int8_t, int32_t>;
    case DType::UInt8:
      return &convert<uint8_t, int32_t>;
    case DType::Bool:
      break;
  }
  return &convert<Bool, int32_t>;
}

}  // namespace
}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenfuse::cpu {

ElementwiseKernel conversion_kernel(DType from, DType to) {
  return TENFUSE_DISPATCH(find_kernel)(from, to);
}

}  // namespace tenfuse::cpu
#endif
