#pragma once

// A batch of GEMMs whose sizes only the device knows. `descriptors.hpp` says what every descriptor
// promises.

#include "tenfuse/descriptors.hpp"

namespace tenfuse {

/// The axis of a GEMM that is cut into groups.
enum class GroupedAxis : uint8_t { None, M, K };

/// `gemm` has one batch axis, with an entry for each group, and no reduced output or live size.
/// Group g is the part of `axis` from `ends[g - 1]`, or 0, to `ends[g]`.
///
/// - M: an entry computes only its group's rows. `a` and the outputs are broadcast over the batch.
///   Rows past the last end become zeros.
/// - K: an entry sums only its group's terms, and no other has any effect. `a` and `b` are
/// broadcast
///   over the batch.
///
/// Ends that fall, or lie outside the axis, give unspecified values, but no access outside a view.
struct GroupedGemmDesc {
  GemmDesc gemm;
  GroupedAxis axis = GroupedAxis::M;
  /// Contiguous int32 [groups].
  View ends{};

  int64_t groups() const { return ends.shape[0]; }
};

}  // namespace tenfuse
