#pragma once

#include "cpu/matrix.hpp"

namespace tenfuse::cpu {

/// An operand of a GEMM that is no matrix in memory, and is made a piece at a time as it is packed.
class Loader {
 public:
  Loader(bool is_b, bool is_along_k, int64_t granule)
      : is_b(is_b), is_along_k(is_along_k), granule(granule) {}
  virtual ~Loader() = default;

  /// Writes `region` of a plane. `target` is floating.
  virtual void load(int64_t plane, const Region& region, const Matrix& target) const = 0;

  const bool is_b;
  /// Whether a target is to be dense along k, as it must be for `a`, or else along n.
  const bool is_along_k;
  /// The multiple in which k is best cut.
  const int64_t granule;
};

/// One plane of a Loader, or its transpose.
struct LoadedMatrix {
  const Loader* loader = nullptr;
  int64_t plane = 0;
  bool is_transposed = false;

  void load(const Region& region, const Matrix& target) const {
    if (is_transposed) return loader->load(plane, region.transposed(), target.transposed());
    loader->load(plane, region, target);
  }
};

}  // namespace tenfuse::cpu
