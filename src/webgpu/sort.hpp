#pragma once

#include "webgpu/runner.hpp"

namespace tenfuse::webgpu {

/// Both have the shape of the lines that were sorted.
struct SortedLines {
  /// The values' ranks, which for ascending integers are the values.
  Scratch keys;
  /// Unsigned, though the dtype is int32.
  Scratch positions;
};

/// Sorts along the middle axis, stably. Lines that are broadcast are sorted once.
SortedLines sort_lines(Runner& runner, const View& input, bool descending);

void argsort(Runner& runner, const ArgsortDesc& desc);

}  // namespace tenfuse::webgpu
