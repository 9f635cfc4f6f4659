#include "cuda/gemm/cost.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cuda/gemm/tiles.hpp"

namespace tenfuse::cuda {
namespace {

// Times are in clocks of one multiprocessor unless they say otherwise.
constexpr double kLaunchSeconds = 2e-6;
constexpr double kMemoryLatency = 1200;
constexpr double kL2BytesPerClock = 48;

// A smooth maximum: two units that are both nearly busy get in each other's way.
double overlapped(double a, double b) { return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b)); }

// Multiply-adds that a multiprocessor does in a clock.
double arithmetic_rate(GemmKernel kernel, DType dtype, const Hardware& hardware) {
  const int capability = hardware.compute_capability;
  const bool is_data_centre = capability % 10 == 0 && capability < 120;
  if (dtype == DType::Float64) return !is_data_centre ? 2 : capability == 80 ? 64 : 128;
  if (kernel == GemmKernel::RegisterTiled) {
    if (is_integer(dtype)) return dtype == DType::Int64 ? 16 : 64;
    return capability == 80 ? 64 : 128;
  }
  const double halves = !is_data_centre ? 512 : capability == 80 ? 1024 : 1280;
  return halves * 2 / static_cast<double>(itemsize(dtype));
}

// The instructions that a warp issues for one element in each lane.
double epilogue_instructions(const EpilogueShape& epilogue) {
  return epilogue.instructions + 2. * epilogue.output_count + 3. * epilogue.count(Access::Summed) +
         16. * epilogue.count(Access::Strided);
}

double block_clocks(const GemmProblem& problem, const Tiling& tiling, int64_t k,
                    const Hardware& hardware) {
  const double bytes = static_cast<double>(itemsize(problem.dtype));
  const double area = tiling.rows * tiling.columns;
  const double multiply =
      area * tiling.depth / arithmetic_rate(tiling.kernel, problem.dtype, hardware);
  const double reread = tiling.rows * tiling.warps_across + tiling.columns * tiling.warps_down;
  const double shared_memory =
      reread * tiling.depth * bytes / (tiling.kernel == GemmKernel::WarpMma ? 128 : 32);
  const double copy = tiling.depth * bytes / kL2BytesPerClock *
                      (tiling.rows * std::sqrt(16. / problem.a.copy_bytes) +
                       tiling.columns * std::sqrt(16. / problem.b.copy_bytes));
  const double step = overlapped(overlapped(multiply, shared_memory), copy);
  const double epilogue = area / 128 * (epilogue_instructions(problem.epilogue) + 4);

  const auto steps = static_cast<double>(ceil_div(k, tiling.depth));
  const int64_t blocks = ceil_div(tile_count(problem, tiling), hardware.multiprocessors);
  const int64_t together = resident_blocks(problem, tiling, hardware);
  const auto waves = static_cast<double>(ceil_div(blocks, together));
  // A block alone cannot hide its barriers, or more latency than its stages cover.
  const double alone = 2 * kMemoryLatency + 2 * epilogue +
                       steps * std::max(step + 150, kMemoryLatency / (tiling.stages - 1));
  return std::max(static_cast<double>(blocks) * (steps * step + epilogue), waves * alone);
}

double hopper_clocks(const GemmProblem& problem, const Tiling& tiling, int64_t k,
                     const Hardware& hardware) {
  const double multiply = tiling.rows / 16. * std::max(tiling.columns / 2., 24 + tiling.columns / 4.);
  const double loaded = 128. * (1. * tiling.loaded_rows / tiling.cluster_across +
                                1. * tiling.columns / tiling.cluster_down);
  const double step = overlapped(multiply, loaded / 64);
  const double main_loop = static_cast<double>(ceil_div(k, tiling.depth)) * step;
  const double epilogue = 500 + tiling.rows * tiling.columns / 128. *
                                    epilogue_instructions(problem.epilogue) * 1.3;
  const auto turns =
      static_cast<double>(ceil_div(tile_count(problem, tiling), hardware.multiprocessors));
  const double turn = tiling.ping_pong ? std::max(main_loop, (main_loop + epilogue) / 2)
                                       : main_loop + epilogue;
  return kMemoryLatency * (tiling.cluster_size() > 1 ? 1.5 : 1) + (turns - 1) * turn + main_loop +
         epilogue;
}

double slot_bytes(const GemmProblem& problem) {
  int64_t bytes = 0;
  for (const Slot& slot : problem.epilogue.slots()) {
    if (slot.access == Access::Dense || slot.access == Access::Strided) bytes += itemsize(slot.dtype);
  }
  return static_cast<double>(bytes * problem.batch * problem.m * problem.n);
}

}  // namespace

GemmCost estimate_cost(const GemmProblem& problem, const GemmConfig& config,
                       const Hardware& hardware) {
  const GemmProblem product = config.problem_for_tiling(problem);
  const int64_t k = config.k_span(problem.k);
  const double clocks = config.tiling.kernel == GemmKernel::WarpgroupMma
                            ? hopper_clocks(product, config.tiling, k, hardware)
                            : block_clocks(product, config.tiling, k, hardware);
  const double factor_bytes = static_cast<double>(problem.batch * (problem.m + problem.n)) *
                              static_cast<double>(problem.k * itemsize(problem.dtype));
  const double busy = clocks / hardware.clock_hertz;
  const double memory = (factor_bytes + slot_bytes(product)) / hardware.memory_bytes_per_second;
  double seconds = kLaunchSeconds + overlapped(busy, memory);
  if (config.splits > 1) {
    seconds += kLaunchSeconds + static_cast<double>(config.splits) * 100 / hardware.clock_hertz +
               (slot_bytes(product) + slot_bytes(problem)) / hardware.memory_bytes_per_second;
  }
  return {.seconds = seconds, .is_memory_bound = memory > busy};
}

}  // namespace tenfuse::cuda
