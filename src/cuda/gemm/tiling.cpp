#include "cuda/gemm/tiling.hpp"

#include <algorithm>
#include <ostream>

#include "core/arithmetic.hpp"
#include "cuda/gemm/streaming.hpp"

namespace tenfuse::cuda {
namespace {

constexpr int kConsumerWarps = 8;

// A `Panel` of gemm/pipeline.cuh.
int64_t panel_bytes(DType dtype, const Tiling& tiling, int64_t rows, const OperandLayout& layout) {
  const int64_t bytes = itemsize(dtype);
  const int64_t padding = line_padding(dtype, tiling, layout);
  const bool k_major = layout.k_major && tiling.kernel == GemmKernel::WarpMma;
  return k_major ? rows * (tiling.depth * bytes + padding)
                 : tiling.depth * (rows * bytes + padding);
}

// The `Footprint` of gemm/sm90_epilogue.cuh, over all warps.
int64_t footprint(std::span<const Slot> slots, const Tiling& tiling, bool are_outputs) {
  const int ring_length = are_outputs ? tiling.output_buffers : tiling.input_buffers;
  int64_t total = 0;
  for (const Slot& slot : slots) {
    const int64_t chunk = round_up(kChunkRows * tiling.chunk_columns * itemsize(slot.dtype), 1024);
    const int64_t widened = itemsize(compute_type(slot.dtype));
    if (slot.access == Access::Dense || (are_outputs && is_staged(slot)))
      total += kConsumerWarps * ring_length * chunk;
    if (slot.access == Access::Row) total += 2 * tiling.columns * widened;
    if (slot.access == Access::Column) total += 2 * tiling.epilogue_rows() * widened;
    if (slot.access == Access::OverRows) total += kConsumerWarps * tiling.columns * widened;
  }
  return total;
}

const char* instruction_name(GemmKernel kernel) {
  switch (kernel) {
    case GemmKernel::RegisterTiled:
      return "register-tiled";
    case GemmKernel::WarpMma:
      return "mma.sync";
    case GemmKernel::WarpgroupMma:
      return "wgmma";
    case GemmKernel::Streaming:
      return "streaming";
    case GemmKernel::WarpgroupStreaming:
      return "streaming wgmma";
    case GemmKernel::ReduceSplits:
      break;
  }
  return "reduce_splits";
}

}  // namespace

int Tiling::threads() const {
  return 32 * (kernel == GemmKernel::WarpgroupMma ? kConsumerWarps + 4 : warps_down * warps_across);
}

int Tiling::epilogue_rows() const {
  return kernel == GemmKernel::WarpgroupMma && !ping_pong ? rows / 2 : rows;
}

int Tiling::epilogue_columns() const {
  constexpr int kColumnsOfAWarp = 128;
  return kernel == GemmKernel::WarpgroupMma ? columns : std::min<int>(columns, kColumnsOfAWarp);
}

// For `mma.sync`, a plain load reads 32 bytes of each of 4 lines at once, which padding spreads
// over the banks. `ldmatrix` would need 16 bytes of it, and copies to such addresses fetch their
// sectors twice. FP8 pays that, since its second set of sums leaves no registers for permuted
// addresses.
int64_t line_padding(DType dtype, const Tiling& tiling, const OperandLayout& layout) {
  if (tiling.kernel == GemmKernel::RegisterTiled) return 16;
  if (tiling.kernel != GemmKernel::WarpMma) return 0;
  const int64_t bytes = itemsize(dtype);
  return bytes == 8 || (bytes == 4 && !layout.k_major) ? 32 : is_float8(dtype) ? 16 : 0;
}

// Passing the accumulators on pays where the epilogue's time goes to arithmetic, not to memory.
bool halves_last_tile(const GemmProblem& problem, const Tiling& tiling) {
  constexpr int kFewestInstructions = 10;
  const EpilogueShape& epilogue = problem.epilogue;
  return tiling.ping_pong && tiling.rows == 128 && epilogue.instructions >= kFewestInstructions &&
         epilogue.output_count == 1 && epilogue.outputs()[0].access == Access::Dense &&
         epilogue.count(Access::Dense) == 1;
}

int64_t panel_rows(int64_t rows, const OperandLayout& layout) {
  return layout.k_major || rows < kStripRows ? rows : round_up(rows, kStripRows);
}

int64_t stage_bytes(const GemmProblem& problem, const Tiling& tiling) {
  if (tiling.kernel == GemmKernel::WarpgroupMma) {
    return (panel_rows(tiling.loaded_rows, problem.a) + panel_rows(tiling.columns, problem.b)) *
           tiling.depth * itemsize(problem.dtype);
  }
  return panel_bytes(problem.dtype, tiling, tiling.rows, problem.a) +
         panel_bytes(problem.dtype, tiling, tiling.columns, problem.b);
}

int64_t shared_bytes(const GemmProblem& problem, const Tiling& tiling) {
  if (tiling.kernel == GemmKernel::ReduceSplits) return 32 * tiling.threads();
  if (is_streaming(tiling.kernel)) return streaming_shared_bytes(problem, tiling);
  const int64_t stages = tiling.stages * stage_bytes(problem, tiling);
  if (tiling.kernel != GemmKernel::WarpgroupMma) {
    return std::max(stages,
                    tiling.rows * (tiling.columns + 8) * itemsize(compute_type(problem.dtype)));
  }
  const int64_t barriers = 16 + 8 * (2 * tiling.stages + kConsumerWarps * tiling.input_buffers);
  const int64_t rest = footprint(problem.epilogue.inputs(), tiling, false) +
                       footprint(problem.epilogue.outputs(), tiling, true);
  // `wgmma` reads the rows of the last stage's A that were not loaded.
  return stages + std::max<int64_t>(rest + barriers, (tiling.rows - tiling.loaded_rows) * 128);
}

int64_t GemmConfig::k_span(int64_t k) const {
  return splits == 1 ? k : round_up(ceil_div(k, splits), tiling.depth);
}

std::ostream& operator<<(std::ostream& stream, const GemmConfig& config) {
  const Tiling& tiling = config.tiling;
  stream << instruction_name(tiling.kernel) << ' ' << tiling.rows << 'x' << tiling.columns << 'x'
         << tiling.depth << ", " << tiling.stages << " stages, ";
  if (tiling.kernel == GemmKernel::WarpgroupMma) {
    stream << (tiling.ping_pong ? "ping-pong" : "cooperative");
  } else {
    stream << tiling.threads() / 32 << " warps";
  }
  if (tiling.cluster_size() > 1) {
    stream << ", cluster " << tiling.cluster_down << 'x' << tiling.cluster_across;
  }
  if (config.splits > 1) stream << ", split-K " << config.splits;
  if (config.copied.a) stream << ", from an aligned copy of a";
  if (config.copied.b) stream << (config.copied.a ? " and" : ", from an aligned copy") << " of b";
  return stream;
}

}  // namespace tenfuse::cuda
