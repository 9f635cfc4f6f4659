#pragma once

// Kernels that spare a decoded token some launches. `descriptors.hpp` says what every descriptor
// promises.

#include "tenfuse/descriptors.hpp"

namespace tenfuse {

/// Two GEMMs of one `a` and of the same sizes, such as a gate's and its up projection's. `first`
/// only rounds its product to the dtype of `a`, and `second` may read that as an input. Neither has
/// a live size.
struct GemmPairDesc {
  GemmDesc first;
  GemmDesc second;
};

/// Turns `query` into `output` and `key` into `keys`, and copies `value` into `values`.
///
/// Those six are [batch, heads, rows, width], of one dtype. Row i of a sequence goes to row
/// `start + i` of the caches. One that is out of
/// range is treated as by an IndexSelectDesc.
struct RotateAndCacheDesc {
  const char* op;
  /// From a pair's members, its cosine and its sine, as operands 0 to 3, to the turned members.
  Program program;
  View query{};
  View key{};
  View value{};
  /// [batch, 1, rows, the pairs that turn].
  View cos{};
  View sin{};
  bool interleaved = false;
  /// int64 [batch], or has no storage; `start` is then `common_start`.
  View starts{};
  int64_t common_start = 0;
  View output{};
  View keys{};
  View values{};
};

}  // namespace tenfuse
