#pragma once

#include <cstdint>
#include <span>

#include "tenfuse/descriptors.hpp"

namespace tenfuse {

/// Maps that share a program and its scalars, and may run in any order: none writes what another
/// reads or writes. There is at least one.
///
/// No input is a position. The outputs are contiguous, as is each input that is not one of
/// `single_inputs`. If an output is reduced, all are, by a sum or a maximum along
/// `ReduceAxis::Columns`, and there are at most `kMostColumns` of those.
struct MapListDesc {
  std::span<const MapDesc> maps{};
  /// A bit for each input that is one element, broadcast.
  uint32_t single_inputs = 0;

  static constexpr int64_t kMostColumns = 1 << 14;
};

}  // namespace tenfuse
