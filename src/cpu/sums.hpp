#pragma once

#include <array>
#include <span>

#include "cpu/matrix.hpp"
#include "cpu/scratch.hpp"
#include "tenfuse/descriptors.hpp"

namespace tenfuse::cpu {

/// Sets totals of `total_type(dtype)` to what `op` starts from.
void start_totals(ReduceOp op, DType dtype, void* totals, int64_t count);
/// Narrows such totals into the first row of `target`.
void store_totals(const void* totals, const Matrix& target, int64_t count);

/// The reduced outputs of one call.
///
/// The iteration space is cut into cells of a size that does not depend on the thread count. Each
/// row and each column of a cell has a total of its own, which one thread at a time adds to, in
/// order. The cells' totals are then added in order too.
class Sums {
 public:
  Sums(const Program& program, std::span<const View> outputs, Extent whole, Extent cell);

  /// `values` has dense rows, and `region` lies within a cell.
  void add(int output, const Matrix& values, const Region& region) const;
  /// Writes the outputs.
  void finish() const;

 private:
  /// How many cells lie along the axis that `output` sums, and the length of the other.
  Extent totals_extent(int output) const;

  std::span<const ProgramOutput> kinds_;
  std::span<const View> outputs_;
  Extent whole_;
  Extent cell_;
  std::array<Scratch, kMaxOutputs> totals_;
};

}  // namespace tenfuse::cpu
