#pragma once

#include <array>
#include <ostream>

#include "conformance/device_test.hpp"

namespace tenfuse::test {

inline constexpr std::array kLayoutSkus = {LayoutSku::Rrr, LayoutSku::Rcr, LayoutSku::Crr,
                                           LayoutSku::Ccr};

struct Sizes {
  int64_t m;
  int64_t n;
  int64_t k;
};

/// Just past tile edges. Only rows of a multiple of 16 bytes reach the fastest GPU kernels, so the
/// two take different paths.
inline constexpr Sizes kOdd = {131, 67, 37};
inline constexpr Sizes kAligned = {136, 200, 72};

inline std::ostream& operator<<(std::ostream& stream, const Sizes& sizes) {
  return stream << "m = " << sizes.m << ", n = " << sizes.n << ", k = " << sizes.k;
}

inline Layout layout_of_a(LayoutSku sku) {
  return sku == LayoutSku::Crr || sku == LayoutSku::Ccr ? Layout::Transposed : Layout::Dense;
}

inline Layout layout_of_b(LayoutSku sku) {
  return sku == LayoutSku::Rcr || sku == LayoutSku::Ccr ? Layout::Transposed : Layout::Dense;
}

}  // namespace tenfuse::test
