#include "cuda/gemm/cost.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cuda/gemm/streaming.hpp"
#include "cuda/gemm/tiles.hpp"

// The constants for Hopper, split-K and misaligned operands were fitted to candidates' times on an
// H100 (docs/cuda-gemm.md); the rest come from large GEMMs there. Times are in clocks of one
// multiprocessor unless they say otherwise.

namespace tenfuse::cuda {
namespace {

constexpr double kLaunchSeconds = 1.5e-6;
// The share of its nominal bandwidth that device memory gives a GEMM.
constexpr double kMemoryEfficiency = 0.85;

// The instructions that a warp issues for one element in each lane.
double epilogue_instructions(const EpilogueShape& epilogue) {
  return epilogue.instructions + 1.7 * epilogue.output_count +
         3. * epilogue.count(Access::OverRows) + 16. * epilogue.count(Access::Strided);
}

// What the epilogue reads and writes for one element.
double matrix_bytes(const EpilogueShape& epilogue) {
  int64_t bytes = 0;
  for (const Slot& slot : epilogue.slots()) {
    const bool is_matrix = slot.access == Access::Dense || slot.access == Access::Strided;
    if (is_matrix) bytes += itemsize(slot.dtype);
  }
  return real(bytes);
}

// ---- A block for each tile ----

// Multiply-adds that a multiprocessor does in a clock.
double arithmetic_rate(GemmKernel kernel, DType dtype, const Hardware& hardware) {
  const int capability = hardware.compute_capability;
  const bool is_data_centre = capability % 10 == 0 && capability < 120;
  if (dtype == DType::Float64) return !is_data_centre ? 2 : capability == 80 ? 64 : 128;
  if (kernel == GemmKernel::RegisterTiled) {
    if (is_integer(dtype)) return dtype == DType::Int64 ? 16 : 64;
    return capability == 80 ? 64 : 110;
  }
  const double half_precision = !is_data_centre ? 512 : capability == 80 ? 1024 : 1280;
  return half_precision * 2 / real(itemsize(dtype));
}

// Pieces too small for an asynchronous copy pass through registers.
bool is_synchronous(const OperandLayout& layout) { return layout.copy_bytes < 4; }

// The time to copy a line, as a multiple of that in pieces of 16 bytes.
double copy_cost(const OperandLayout& layout) {
  return std::sqrt(16. / layout.copy_bytes) * (is_synchronous(layout) ? 2 : 1);
}

double block_step(const GemmProblem& problem, const Tiling& tiling, const Hardware& hardware) {
  constexpr double kL2BytesPerClock = 23;
  const double line_bytes = real(tiling.depth * itemsize(problem.dtype));
  const double multiply = real(tiling.rows * tiling.columns * tiling.depth) /
                          arithmetic_rate(tiling.kernel, problem.dtype, hardware);
  const double fragment_bytes_per_clock = tiling.kernel == GemmKernel::WarpMma ? 128 : 32;
  const double fragments = line_bytes / fragment_bytes_per_clock *
                           (tiling.rows * tiling.warps_across + tiling.columns * tiling.warps_down);
  const double copies =
      line_bytes / kL2BytesPerClock *
      (tiling.rows * copy_cost(problem.a) + tiling.columns * copy_cost(problem.b));
  return overlapped(overlapped(multiply, fragments), copies);
}

double block_clocks(const GemmProblem& problem, const Tiling& tiling, double steps,
                    const Hardware& hardware) {
  constexpr double kStart = 2400;
  constexpr double kBarrier = 150;
  constexpr double kLoadLatency = 1200;
  const double step = block_step(problem, tiling, hardware);
  const double epilogue =
      tiling.rows * tiling.columns / 128. * (epilogue_instructions(problem.epilogue) + 4);
  const int64_t blocks = ceil_div(tile_count(problem, tiling), hardware.multiprocessors);
  const double together = kStart + real(blocks) * (steps * step + epilogue);
  // A block alone hides neither its barriers nor more latency than its stages cover, and with few
  // warps it leaves schedulers idle.
  const double stalls = kLoadLatency * (is_synchronous(problem.a) + is_synchronous(problem.b));
  const double lone_step =
      std::max(step * std::max(1., 128. / tiling.threads()) + kBarrier + stalls,
               kLoadLatency / (tiling.stages - 1));
  const double waves = real(ceil_div(blocks, resident_blocks(problem, tiling, hardware)));
  return std::max(together, waves * (kStart + steps * lone_step + 2 * epilogue));
}

// ---- Hopper ----

// The accelerator's time goes by lines of 128 bytes, however much of each it reads. This is the
// cost of a block's share of a slab, in aligned lines.
double lines_requested(const OperandLayout& layout, int pitch_alignment, int64_t tile_rows,
                       int sharers) {
  constexpr double kOffSector = 2.7;
  constexpr double kOffLine = 1.8;
  constexpr double kEveryOtherOffLine = 1.5;
  const bool has_half_strips = !layout.k_major && tile_rows % kStripRows != 0;
  const double each = pitch_alignment < 32                ? kOffSector
                      : pitch_alignment < kCacheLineBytes ? kOffLine
                      : has_half_strips                   ? kEveryOtherOffLine
                                                          : 1;
  const int64_t lines = layout.k_major ? tile_rows : round_up(tile_rows, kStripRows);
  return each * real(lines) / sharers;
}

// `idle` is the share of the multiprocessors that have no block. They leave the others their power,
// of which the GPU is short, and their part of the L2's bandwidth.
double hopper_step(const GemmProblem& problem, const Tiling& tiling, double idle) {
  // At the power limit the clock falls, and filling a line costs time though it overlaps.
  constexpr double kThrottling = 1.16;
  constexpr double kPerLineFilled = 0.7;
  constexpr double kPowerOfIdle = 0.38;
  constexpr double kPerRequestOfA = 1.94;
  constexpr double kPerRequestOfB = 2.16;
  constexpr double kBandwidthOfIdle = 0.67;
  // Neighbouring blocks ask for the same B at the same time, so it is A that loads the L2.
  constexpr double kPerLineFromL2 = 3.6;
  constexpr double kShortestStep = 86;
  constexpr double kLoadLatency = 365;
  constexpr double kCooperativePenalty = 1.02;
  // In FP8, a consumer waits for each 64 rows and adds them up.
  const double waits = is_float8(problem.dtype) ? 100. * tiling.epilogue_rows() / 64 : 0;
  const double slabs = real(tiling.depth * itemsize(problem.dtype)) / 128;
  // A narrow instruction waits for shared memory rather than for the tensor cores.
  const double instruction = std::max(tiling.columns / 2., 17 + tiling.columns / 4.);
  const double busy = slabs * (kThrottling * tiling.rows / 16. * instruction + waits) +
                      kPerLineFilled * real(stage_bytes(problem, tiling)) / 128;
  const double requests =
      slabs * (kPerRequestOfA * lines_requested(problem.a, problem.a_pitch_alignment,
                                                tiling.loaded_rows, tiling.cluster_across) +
               kPerRequestOfB * lines_requested(problem.b, problem.b_pitch_alignment,
                                                tiling.columns, tiling.cluster_down));
  const double from_l2 = slabs * kPerLineFromL2 * real(panel_rows(tiling.loaded_rows, problem.a)) /
                         tiling.cluster_across;
  const double loading = overlapped(requests * (1 - kBandwidthOfIdle * idle), from_l2 * (1 - idle));
  // Two stages are being multiplied, and only the rest are on their way.
  const double least = overlapped(kShortestStep, kLoadLatency / (tiling.stages - 2));
  const double most = overlapped(busy * (1 - kPowerOfIdle * idle), loading);
  return overlapped(most, least) * (tiling.ping_pong ? 1 : kCooperativePenalty);
}

double hopper_epilogue(const GemmProblem& problem, const Tiling& tiling) {
  constexpr double kPerTile = 510;
  constexpr double kPerChunk = 200;
  constexpr double kInputLatency = 520;
  constexpr double kPerByte = 0.009;
  // A loop picks each chunk out of all the accumulators.
  const double picking = tiling.unroll_epilogue ? 0 : 16;
  // In ping-pong a scheduler has one warp to run, which stalls as often as it issues.
  // Of what an element costs that is stored straight from the accumulators, staging saves this.
  const double saved =
      8. * static_cast<double>(std::ranges::count_if(problem.epilogue.outputs(), is_staged));
  const double each =
      (epilogue_instructions(problem.epilogue) - saved + picking) * (tiling.ping_pong ? 2 : 1);
  const bool waits_for_inputs =
      tiling.input_buffers == 1 &&
      std::ranges::count(problem.epilogue.inputs(), Access::Dense, &Slot::access) > 0;
  const double chunks = tiling.epilogue_rows() / 64. * tiling.columns / tiling.chunk_columns;
  return kPerTile + (kPerChunk + (waits_for_inputs ? kInputLatency : 0)) * chunks +
         tiling.rows * tiling.columns * (each / 128 + kPerByte * matrix_bytes(problem.epilogue));
}

double hopper_clocks(const GemmProblem& problem, const GemmConfig& config, double steps,
                     const Hardware& hardware) {
  constexpr double kStart = 400;
  constexpr double kPerPartner = 130;
  // The share of a hidden epilogue that still shows, in power and in register bandwidth.
  constexpr double kHiddenShare = 0.16;
  constexpr double kHalvedShare = 0.8;
  const Tiling& tiling = config.tiling;
  const double idle = 1 - real(config.blocks) / hardware.multiprocessors;
  const double main_loop = steps * hopper_step(problem, tiling, idle);
  const double epilogue = hopper_epilogue(problem, tiling);
  const double turn =
      tiling.ping_pong ? std::max(main_loop + kHiddenShare * epilogue, (main_loop + epilogue) / 2)
                       : main_loop + epilogue;
  const double turns = real(ceil_div(tile_count(problem, tiling), config.blocks));
  return kStart + kPerPartner * (tiling.cluster_size() - 1) + (turns - 1) * turn + main_loop +
         epilogue * (halves_last_tile(problem, tiling) ? kHalvedShare : 1);
}

// ---- Device memory ----

double operand_bytes(const GemmProblem& problem) {
  const double a = real(problem.m) / (problem.patches == Patches::A ? problem.overlap : 1);
  const double b = real(problem.n) / (problem.patches == Patches::B ? problem.overlap : 1);
  return real(problem.batch) * real(problem.k) *
         (a * real(itemsize(problem.dtype)) +
          b * (problem.is_pair ? 2 : 1) * bytes_per_weight(problem));
}

double epilogue_bytes(const GemmProblem& problem) {
  return matrix_bytes(problem.epilogue) * real(problem.batch * problem.m * problem.n);
}

double reduce_seconds(const GemmProblem& problem, int64_t splits, const Hardware& hardware) {
  constexpr double kReduceSeconds = 1.4e-6;
  constexpr double kPerSplit = 350;
  const double bytes = epilogue_bytes(split_k(problem, splits)) + epilogue_bytes(problem);
  return kReduceSeconds + real(splits) * kPerSplit / hardware.clock_hertz +
         bytes / hardware.memory_bytes_per_second;
}

// Each copy is an allocation on the host too.
double copy_seconds(const GemmProblem& problem, CopiedOperands copied, const Hardware& hardware) {
  constexpr double kPerCopy = 2e-6;
  return (copied.a ? kPerCopy : 0) + (copied.b ? kPerCopy : 0) +
         2 * copied_bytes(problem, copied) / (kMemoryEfficiency * hardware.memory_bytes_per_second);
}

}  // namespace

double overlapped(double a, double b) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b));
}

double dequantize_seconds(const GemmProblem& problem, const Hardware& hardware) {
  const double bytes = real(problem.batch * problem.n) * real(problem.k) *
                       (bytes_per_weight(problem) + real(itemsize(problem.dtype)));
  return kLaunchSeconds + bytes / (kMemoryEfficiency * hardware.memory_bytes_per_second);
}

GemmCost estimate_cost(const GemmProblem& problem, const GemmConfig& config,
                       const Hardware& hardware) {
  const Tiling& tiling = config.tiling;
  const GemmProblem tiled = config.problem_for_tiling(problem);
  const double steps = real(ceil_div(config.k_span(problem.k), tiling.depth));
  const double clocks =
      tiling.kernel == GemmKernel::WarpgroupMma ? hopper_clocks(tiled, config, steps, hardware)
      : is_streaming(tiling.kernel)             ? streaming_clocks(tiled, tiling, steps, hardware)
                                                : block_clocks(tiled, tiling, steps, hardware);
  const double busy = clocks / hardware.clock_hertz;
  const double memory = (operand_bytes(problem) + epilogue_bytes(tiled)) /
                        (kMemoryEfficiency * hardware.memory_bytes_per_second);
  const double reduce = config.splits > 1 ? reduce_seconds(problem, config.splits, hardware) : 0;
  const double copies = copy_seconds(problem, config.copied, hardware);
  return {.seconds = kLaunchSeconds + copies + overlapped(busy, memory) + reduce,
          .is_memory_bound = memory > busy};
}

}  // namespace tenfuse::cuda
