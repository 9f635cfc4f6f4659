#pragma once

#include "cpu/matrix.hpp"

namespace tenfuse::cpu {

/// Rows of a NormDesc or a NormBackwardDesc. All are dense, and an absent one has no data.
struct NormRows {
  Matrix grad{};
  Matrix input{};
  Matrix weight{};
  Matrix bias{};
  Matrix statistics{};
  Matrix result{};
  Extent extent{};
  double eps = 0;
  bool centered = true;
};

using NormKernel = void (*)(const NormRows& rows);
NormKernel norm_kernel(DType dtype, bool backward);

}  // namespace tenfuse::cpu
