#include "cuda/gemm/streaming.hpp"

#include <algorithm>
#include <limits>

#include "core/arithmetic.hpp"
#include "core/block_layout.hpp"
#include "cuda/gemm/cost.hpp"
#include "cuda/gemm/tiles.hpp"

namespace tenfuse::cuda {
namespace {

// With more rows, a dense weight is better off in the other kernels.
constexpr int64_t kMostDenseRows = 16;
// And with more in float32, a quantized one is better dequantized once.
constexpr int64_t kMostFmaRows = 64;
constexpr int kLinesOfAWarp = 16;

struct Warps {
  int16_t across, down, chunks;
};

constexpr std::array<Warps, 10> kStreamingWarps = {{
    {1, 4, 1},
    {1, 4, 4},
    {2, 2, 1},
    {2, 2, 2},
    {2, 4, 4},
    {4, 1, 1},
    {4, 2, 2},
    {8, 1, 1},
    {8, 2, 2},
    {16, 1, 1},
}};

// Whether B is a `DensePanel`, and not a `BlockPanel`.
bool is_swizzled(const GemmProblem& problem) {
  return !problem.format && problem.b.copy_bytes == 16;
}

bool can_stream(GemmKernel kernel, const GemmProblem& problem) {
  if (!problem.a.k_major || !problem.a.mappable || !problem.b.k_major || !problem.b.contiguous ||
      problem.k > std::numeric_limits<int32_t>::max() / 8 || problem.has_live_k ||
      problem.patches != Patches::None || problem.grouped == GroupedAxis::K) {
    return false;
  }
  const bool is_half = problem.dtype == DType::BFloat16 || problem.dtype == DType::Float16;
  if (kernel == GemmKernel::WarpgroupStreaming) {
    // A tensor map has two axes for the batch, and 32-bit coordinates.
    return is_half && problem.format && problem.m > 8 && problem.batch_axes <= 2 &&
           std::max(problem.m, problem.batch) <= std::numeric_limits<int32_t>::max() / 2;
  }
  if (!problem.format) {
    return is_half ? problem.m <= kMostDenseRows
                   : problem.dtype == DType::Float32 && is_swizzled(problem) &&
                         problem.m <= kMostDenseRows / 2;
  }
  return is_half || (problem.dtype == DType::Float32 && problem.m <= kMostFmaRows);
}

// The least that holds all the rows, and a few before it.
std::vector<int16_t> tile_rows(GemmKernel kernel, const GemmProblem& problem) {
  std::vector<int16_t> rows = {2, 8, 16, 32, 64};
  if (kernel == GemmKernel::WarpgroupStreaming) rows = {16, 32, 64, 96, 128, 192, 256};
  if (problem.dtype == DType::Float32) rows = {1, 2, 4};
  const auto enough = std::min(std::ranges::lower_bound(rows, problem.m), rows.end() - 1);
  const auto before = problem.m <= kMostDenseRows ? 0 : kernel == GemmKernel::Streaming ? 2 : 4;
  return {enough - std::min<ptrdiff_t>(before, enough - rows.begin()), enough + 1};
}

// What of a chunk of A a stage of the `wgmma` loop holds: its `kSlice`.
int64_t slice_of(const Tiling& tiling) {
  return tiling.rows <= 32 ? 256 : tiling.rows <= 64 ? 128 : 64;
}

int64_t lines_of(const Tiling& tiling) { return int64_t{kLinesOfAWarp} * tiling.warps_across; }

// A line of a `WeightPanel`, or of a `WeightChunk`.
int64_t line_bytes(const GemmProblem& problem, const Tiling& tiling) {
  const int depth = tiling.kernel == GemmKernel::Streaming ? tiling.depth : kStreamingChunk;
  const auto bytes = static_cast<int64_t>(depth * bytes_per_weight(problem));
  if (is_swizzled(problem)) return bytes;
  const bool is_aligned = problem.b.copy_bytes == 16 && bytes % 16 == 0;
  return 16 * (ceil_div(bytes + (is_aligned ? 0 : 15), 16) | 1);
}

// The deepest pipeline that leaves room for another block, else two stages.
bool fit_stages(Tiling& tiling, const GemmProblem& problem, const Hardware& hardware) {
  const int64_t half = hardware.shared_bytes_per_multiprocessor / 2 - 1024;
  tiling.stages = 4;
  while (tiling.stages > 2 && streaming_shared_bytes(problem, tiling) > half) --tiling.stages;
  return streaming_shared_bytes(problem, tiling) <= hardware.shared_bytes_per_block;
}

// The `wgmma` loop has a ring of slices of A, and one of the weight's chunks. Small blocks share
// a multiprocessor.
bool fit_rings(Tiling& tiling, const GemmProblem& problem, const Hardware& hardware) {
  const int64_t room = hardware.shared_bytes_per_multiprocessor / tiling.resident_blocks - 1024;
  const auto fits = [&] { return streaming_shared_bytes(problem, tiling) <= room; };
  tiling.stages = slice_of(tiling) == kStreamingChunk ? 3 : 4;
  tiling.input_buffers = tiling.rows <= 128 ? 4 : 2;
  while (tiling.input_buffers > 2 && !fits()) --tiling.input_buffers;
  if (!fits()) return false;
  for (tiling.stages = 6; !fits();) --tiling.stages;
  return true;
}

// Of a thread.
int registers_for(GemmKernel kernel, int rows, DType dtype) {
  if (kernel == GemmKernel::WarpgroupStreaming) return rows <= 64 ? 128 : 256;
  return rows <= 16 && itemsize(dtype) == 2 ? 80 : rows <= 32 ? 128 : 168;
}

}  // namespace

double bytes_per_weight(const GemmProblem& problem) {
  if (!problem.format) return static_cast<double>(itemsize(problem.dtype));
  const BlockLayout& layout = layout_of(*problem.format);
  return static_cast<double>(layout.bytes) / layout.size;
}

std::vector<Tiling> streaming_tilings(GemmKernel kernel, const GemmProblem& problem,
                                      const Hardware& hardware) {
  std::vector<Tiling> tilings;
  if (!can_stream(kernel, problem)) return tilings;
  const bool by_warpgroups = kernel == GemmKernel::WarpgroupStreaming;
  for (const int16_t rows : tile_rows(kernel, problem)) {
    for (const auto [across, down, chunks] : kStreamingWarps) {
      const int warps = across * down;
      const int most_warps = 2048 / registers_for(kernel, rows, problem.dtype);
      if (by_warpgroups ? across % 4 != 0 || warps > most_warps : warps > 8) continue;
      if ((problem.is_pair && across == 1) || (chunks - 1) * kStreamingChunk >= problem.k) continue;
      Tiling tiling{
          .kernel = kernel,
          .rows = rows,
          .columns = static_cast<int16_t>(kLinesOfAWarp * across / (problem.is_pair ? 2 : 1)),
          .depth = static_cast<int16_t>(chunks * kStreamingChunk),
          .unroll_epilogue = rows >= 64 && unrolls_block_epilogue(problem.epilogue),
          .warps_down = down,
          .warps_across = across,
          .resident_blocks = static_cast<int16_t>(most_warps / warps),
          .loaded_rows = rows};
      if ((by_warpgroups ? fit_rings : fit_stages)(tiling, problem, hardware))
        tilings.push_back(tiling);
    }
  }
  return tilings;
}

int64_t streaming_shared_bytes(const GemmProblem& problem, const Tiling& tiling) {
  const int64_t chunks = tiling.depth / kStreamingChunk;
  const auto rows = [&](int64_t depth) {
    return chunks * round_up(tiling.rows * depth * itemsize(problem.dtype), 1024);
  };
  const int64_t weights = lines_of(tiling) * line_bytes(problem, tiling);
  const bool has_rings = tiling.kernel == GemmKernel::WarpgroupStreaming;
  const int64_t stages =
      has_rings ? tiling.stages * rows(slice_of(tiling)) + tiling.input_buffers * chunks * weights
                : tiling.stages * (rows(kStreamingChunk) + weights);
  const int64_t sums = chunks * tiling.rows * (lines_of(tiling) + 4) * 4;
  const int64_t barriers = has_rings ? 1024 : 0;
  return round_up(std::max({stages, sums, int64_t{32} * tiling.threads()}), 1024) + barriers;
}

// The constants are fitted to some 500 candidates' times on an H200.
double streaming_clocks(const GemmProblem& problem, const Tiling& tiling, double steps,
                        const Hardware& hardware) {
  constexpr double kStart = 680;
  constexpr double kBytesPerClock = 95;
  constexpr double kShortestStep = 890;
  // What a block alone loses at its barrier. Others beside it fill the gap.
  constexpr double kBarrier = 125;
  constexpr double kSchedulers = 4;
  const double rows = real(std::min<int64_t>(problem.m, tiling.rows));
  const double padded_rows = std::max<int>(tiling.rows, 8);
  // What a scheduler spends on one warp's chunk.
  const double unpack = is_swizzled(problem) ? 0
                        : !problem.format
                            ? 600
                            : (problem.exact_weights ? 1070 : 830) +
                                  (layout_of(*problem.format).high.bits > 0 ? 570 : 0);
  const double multiply = problem.dtype == DType::Float32 ? 240 + 170. * tiling.rows
                          : tiling.kernel == GemmKernel::WarpgroupStreaming
                              ? 4.3 * padded_rows
                              : (hardware.compute_capability == 90 ? 5.1 : 8) * padded_rows;
  const double bytes = tiling.depth * (real(lines_of(tiling)) * bytes_per_weight(problem) +
                                       rows * real(itemsize(problem.dtype)));
  const double chunks = real(tiling.warps_across * tiling.depth / kStreamingChunk);
  const double step = chunks * (unpack + multiply) / kSchedulers + bytes / kBytesPerClock;
  const double latency = kShortestStep + 0.72 * multiply + 1.65 * bytes / tiling.threads();
  const double epilogue = rows * tiling.columns / 128 * (problem.epilogue.instructions + 29);
  const auto wave = [&](int64_t blocks) {
    if (blocks == 0) return 0.;
    return kStart + steps * overlapped(real(blocks) * step + kBarrier / real(blocks), latency) +
           epilogue;
  };
  const int64_t blocks = ceil_div(tile_count(problem, tiling), hardware.multiprocessors);
  const int64_t resident = resident_blocks(problem, tiling, hardware);
  return real(blocks / resident) * wave(resident) + wave(blocks % resident);
}

StreamingArguments streaming_arguments(const GemmDesc* first_of_pair) {
  if (first_of_pair == nullptr) return {};
  const View& output = first_of_pair->outputs[0];
  return {first_of_pair->b.data(), output.data(), output.strides[0], output.strides[1]};
}

}  // namespace tenfuse::cuda
