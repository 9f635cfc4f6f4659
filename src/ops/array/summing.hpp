#pragma once

// Sums of a formula's results over any axes.

#include <vector>

#include "ops/array/axes.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/sum_to.hpp"

namespace tenfuse {

/// How much of the reduction a map can do as it goes. `summed` does the rest.
inline ReduceAxis summed_in_map(const Reduced& reduced) {
  const Shape& shape = reduced.whole;
  const bool along_last = !shape.empty() && shape[-1] > 1 && reduced.axes[shape.size() - 1];
  return along_last ? ReduceAxis::Columns : ReduceAxis::None;
}

/// The totals, with their axes kept, of a formula whose results reduce `summed_in_map`.
inline std::vector<Tensor> summed(const char* op, const Formula& formula, Operands operands,
                                  const Reduced& reduced) {
  std::vector<Tensor> totals = apply_map(op, formula, operands);
  for (Tensor& total : totals) total = sum_to(total, reduced.shape(true));
  return totals;
}

}  // namespace tenfuse
