#include "webgpu/attention/select.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace tenfuse::webgpu {
namespace {

constexpr int64_t kTileRows = 64;
constexpr int64_t kDecodingRows = 16;

// The longest walk: short enough for a GPU's watchdog, and for lavapipe, which leaves its loops
// after 65,535 iterations.
constexpr int64_t kLongestWalk = 32768;
constexpr int64_t kLongestSoftwareWalk = 2048;
/// One tile of queries to a head cannot occupy a GPU, so its keys are split at this size.
constexpr int64_t kSplitKeys = 256;
constexpr int64_t kMostSplits = 256;

}  // namespace

AttentionKernel select_attention(const AttentionProblem& problem, const Hardware& hardware) {
  const bool is_software = hardware.kind == AdapterKind::Software;
  const int64_t longest = is_software ? kLongestSoftwareWalk : kLongestWalk;
  AttentionKernel kernel = {.tile_rows = kTileRows,
                            .sum_quads = problem.width > 64 ? 2 : 1,
                            .chunk = std::min(round_up(problem.columns, kBlockColumns), longest),
                            .unrolled = !is_software};
  if (problem.by_key) {
    if (problem.heads * kernel.chunk <= longest) kernel.heads = problem.heads;
  } else if (problem.rows <= kTileRows) {
    if (problem.heads * problem.rows <= kTileRows) kernel.heads = problem.heads;
    if (kernel.heads * problem.rows <= kDecodingRows) kernel.tile_rows = kDecodingRows;
    const int64_t split = round_up(ceil_div(problem.columns, kMostSplits), kSplitKeys);
    kernel.chunk = std::min(kernel.chunk, split);
  }
  // Eight rows to a thread save a third of the reads of workgroup memory, while their sums take at
  // most 64 registers. A CPU has too few for that.
  if (!is_software && kernel.tile_rows == kTileRows && problem.results * kernel.sum_quads <= 2) {
    kernel.row_quads = 2;
  }
  return kernel;
}

}  // namespace tenfuse::webgpu
