#pragma once

#include <span>

#include "tenfuse/descriptors.hpp"

namespace tenfuse {

/// Maps that share a program and its scalars, and may run in any order: none writes what another
/// reads or writes. There is at least one.
///
/// No input is a position. Each input is either one element in every map, or contiguous in every
/// map, as the outputs are. If an output is reduced, all are, by a sum along `ReduceAxis::Columns`,
/// and there are at most `kMostColumns` of those.
struct MapListDesc {
  std::span<const MapDesc> maps{};

  static constexpr int64_t kMostColumns = 1 << 14;
};

}  // namespace tenfuse
