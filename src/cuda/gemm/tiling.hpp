#pragma once

#include <cstdint>
#include <iosfwd>

#include "cuda/gemm/problem.hpp"

namespace tenfuse::cuda {

enum class GemmKernel : int16_t {
  RegisterTiled,       ///< gemm/register_tiled.cuh
  WarpMma,             ///< gemm/sm80.cuh
  WarpgroupMma,        ///< gemm/sm90.cuh
  ReduceSplits,        ///< gemm/reduce_splits.cuh
  Streaming,           ///< gemm/streaming.cuh, with streaming_sm80.cuh
  WarpgroupStreaming,  ///< The same, with streaming_sm90.cuh
};

constexpr bool is_streaming(GemmKernel kernel) {
  return kernel == GemmKernel::Streaming || kernel == GemmKernel::WarpgroupStreaming;
}

/// The shape of a kernel. Each field is a constant of its source.
struct Tiling {
  GemmKernel kernel = GemmKernel::RegisterTiled;
  /// The tile, and the part of K that a stage holds.
  int16_t rows = 0;
  int16_t columns = 0;
  int16_t depth = 0;
  int16_t stages = 0;
  /// Whether the epilogue's code is repeated for speed, or is a loop that compiles sooner.
  int16_t unroll_epilogue = false;

  // For every kernel but WarpgroupMma. In the streaming kernels, "down" is along K.
  int16_t warps_down = 1;
  int16_t warps_across = 1;
  /// Blocks that a multiprocessor's registers must hold at once.
  int16_t resident_blocks = 1;

  // For WarpgroupMma. WarpgroupStreaming has `loaded_rows`, and `input_buffers` of the weight.
  int16_t ping_pong = false;
  int16_t cluster_down = 1;
  int16_t cluster_across = 1;
  /// Fewer than `rows` if A has no more.
  int16_t loaded_rows = 0;
  /// The width of the epilogue's chunks, and the lengths of a warp's two rings of them.
  int16_t chunk_columns = 32;
  int16_t input_buffers = 1;
  int16_t output_buffers = 1;

  int threads() const;
  int cluster_size() const { return cluster_down * cluster_across; }
  /// The rows that one epilogue covers, and so that a reduced output has one partial result for.
  int epilogue_rows() const;
  /// The columns that such an output has one for.
  int epilogue_columns() const;

  bool operator==(const Tiling&) const = default;
};

/// The rows of a chunk of the WarpgroupMma kernel's epilogue.
inline constexpr int kChunkRows = 16;

/// The rows of a line in that kernel's panels, where they are not K-major.
inline constexpr int kStripRows = 64;

/// The kernel that ends a split of K.
inline constexpr Tiling kReduceSplitsTiling{
    .kernel = GemmKernel::ReduceSplits, .rows = 8, .columns = 64, .warps_down = 4};

/// The bytes that follow each line of an operand's `Panel` (gemm/pipeline.cuh).
int64_t line_padding(DType dtype, const Tiling& tiling, const OperandLayout& layout);

/// Whether that kernel passes an output that TMA cannot store through shared memory, to store it in
/// runs of neighbours.
inline bool is_staged(const Slot& output) {
  return output.access == Access::Strided && itemsize(output.dtype) <= 4;
}

/// Whether the consumers of the WarpgroupMma kernel share a block's last epilogue.
bool halves_last_tile(const GemmProblem& problem, const Tiling& tiling);

/// The lines of 128 bytes that the WarpgroupMma kernel keeps for `rows` of an operand: whole
/// strips.
int64_t panel_rows(int64_t rows, const OperandLayout& layout);

/// The dynamic shared memory of one stage, and of the whole kernel, which asserts that it is
/// enough.
int64_t stage_bytes(const GemmProblem& problem, const Tiling& tiling);
int64_t shared_bytes(const GemmProblem& problem, const Tiling& tiling);

/// One way to compute a GEMM.
struct GemmConfig {
  Tiling tiling{};
  /// With more than one split of K, `tiling` is for `split_k` of the problem, and a reduction
  /// follows.
  int64_t splits = 1;
  /// The most blocks of the WarpgroupMma kernel, each of which works through many tiles.
  int64_t blocks = 0;
  /// Those that are first copied to aligned scratch memory.
  CopiedOperands copied{};

  GemmProblem problem_for_tiling(const GemmProblem& problem) const {
    const GemmProblem whole = with_copied(problem, copied);
    return splits == 1 ? whole : split_k(whole, splits);
  }
  /// The length of each split of K but the last.
  int64_t k_span(int64_t k) const;

  bool operator==(const GemmConfig&) const = default;
};

/// In a line: "wgmma 128x192x64, 4 stages, ping-pong, cluster 2x1".
std::ostream& operator<<(std::ostream& stream, const GemmConfig& config);

}  // namespace tenfuse::cuda
