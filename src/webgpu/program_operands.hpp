#pragma once

#include "webgpu/runner.hpp"

namespace tenfuse::webgpu {

/// The tensors of a `map` or of an epilogue. A summed output goes to scratch memory as partial
/// sums, which `add_up_sums` reduces.
class ProgramOperands {
 public:
  /// Each thread sums `band_rows` rows, and there are `bands` rows of such sums. Or, with a
  /// `column_step`, it sums a row's columns that lie so far apart, and boxes hold whole rows.
  ProgramOperands(Runner& runner, const MapDesc& desc, int64_t band_rows, int64_t bands,
                  int64_t column_step = 0);

  /// Adds the program and its tensors within `box` to `launch`, and returns how many neighbours
  /// `apply` serves: four if `may_widen` and the tensors allow it, else one.
  int add_to(Launch& launch, const Box& box, bool may_widen) const;
  void add_up_sums() const;

 private:
  Runner& runner_;
  const MapDesc& desc_;
  int64_t band_rows_;
  int64_t bands_;
  int64_t column_step_;
  /// By output, if there is any sum.
  std::vector<Scratch> partial_sums_;
};

}  // namespace tenfuse::webgpu
