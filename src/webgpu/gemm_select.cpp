#include "webgpu/gemm_select.hpp"

#include <algorithm>
#include <array>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"

namespace tenfuse::webgpu {
namespace {

constexpr std::array kTiles = {
    Tile{.m = 128, .n = 128, .k = 16, .quads_m = 2, .quads_n = 2, .stages = 1, .efficiency = 1.0},
    Tile{.m = 128,
         .n = 128,
         .k = 8,
         .quads_m = 4,
         .quads_n = 2,
         .stages = 2,
         .efficiency = 1.05,
         .for_column_major_a = true},
    Tile{.m = 128, .n = 64, .k = 16, .quads_m = 2, .quads_n = 2, .stages = 1, .efficiency = 0.9},
    Tile{.m = 64, .n = 64, .k = 16, .quads_m = 1, .quads_n = 1, .stages = 1, .efficiency = 0.7},
    Tile{.m = 16, .n = 128, .k = 16, .quads_m = 1, .quads_n = 1, .stages = 1, .efficiency = 0.5},
};

// A longer loop loses accuracy, and lavapipe leaves any loop after 65,535 iterations.
constexpr int64_t kLongestChunk = 16384;
constexpr int64_t kShortestChunk = 64;

// Costs are in cycles of one core, which does 128 multiply-adds in each.
constexpr double kMultiplyAddsPerCycle = 128;
constexpr double kElementsMovedPerCycle = 3;
constexpr double kMemoryLatency = 600;
constexpr double kLaunchCycles = 10000;
constexpr double kDirectEfficiency = 0.08;
// The direct kernel has a few loads in flight at a time.
constexpr int64_t kDirectStepsPerLatency = 8;

double estimate_cycles(const GemmKernel& kernel, const GemmProblem& problem,
                       const Hardware& hardware) {
  const int64_t chunks = ceil_div(problem.k, kernel.chunk);
  const int64_t results = problem.batch * problem.m * problem.n;
  const std::optional<Tile>& tile = kernel.tile;
  const int64_t workgroups =
      tile ? problem.batch * chunks * ceil_div(problem.m, tile->m) * ceil_div(problem.n, tile->n)
           : ceil_div(results * chunks, kWorkgroupThreads);
  const int64_t steps = round_up(kernel.chunk, tile ? tile->k : 1);
  const double per_workgroup =
      static_cast<double>(steps) / kMultiplyAddsPerCycle *
      (tile ? tile->m * tile->n / tile->efficiency : kWorkgroupThreads / kDirectEfficiency);
  double cycles = static_cast<double>(ceil_div(workgroups, hardware.cores())) * per_workgroup;
  // A core's workgroups hide one another's waits, but not the chain of waits within one.
  if (hardware.kind != AdapterKind::Software) {
    const int64_t waits = ceil_div(steps, tile ? tile->k : kDirectStepsPerLatency);
    cycles += kMemoryLatency * static_cast<double>(waits);
  }
  if (chunks > 1) {
    const double moved = 2.0 * static_cast<double>(results) * static_cast<double>(chunks + 1);
    cycles +=
        2 * kLaunchCycles + moved / kElementsMovedPerCycle / static_cast<double>(hardware.cores());
  }
  return cycles;
}

bool can_serve(const Tile& tile, const GemmProblem& problem, const Hardware& hardware) {
  // A CPU has no registers for more than one block per thread, and compiles them slowly.
  if (hardware.kind == AdapterKind::Software && tile.quads_m * tile.quads_n > 1) return false;
  if (tile.for_column_major_a && !problem.a_is_column_major) return false;
  return problem.dtype != DType::Int64 && tile.workgroup_bytes() <= hardware.workgroup_bytes;
}

}  // namespace

std::span<const Tile> tiles() { return kTiles; }

GemmKernel select_gemm(const GemmProblem& problem, const Hardware& hardware) {
  int64_t longest = std::min(kLongestChunk, problem.longest_chunk);
  if (problem.k <= longest) {
    longest = std::max<int64_t>(problem.k, 1);
  } else if (longest >= 4) {
    longest = longest / 4 * 4;
  }
  GemmKernel best{.chunk = longest};
  // A small GEMM gets the kernel that is quickest to compile. A software driver takes a second
  // over a tiled one.
  double least = estimate_cycles(best, problem, hardware);
  if (least < (hardware.kind == AdapterKind::Software ? 100 : 1) * kLaunchCycles) return best;

  const auto consider = [&](const std::optional<Tile>& tile) {
    for (int64_t chunk = longest;; chunk = round_up(ceil_div(chunk, 2), kShortestChunk)) {
      const double cycles = estimate_cycles({tile, chunk}, problem, hardware);
      if (cycles < least) {
        least = cycles;
        best = {tile, chunk, hardware.kind != AdapterKind::Software};
      }
      if (chunk <= kShortestChunk || !problem.may_split) break;
    }
  };
  consider(std::nullopt);
  for (const Tile& tile : kTiles) {
    if (can_serve(tile, problem, hardware)) consider(tile);
  }
  return best;
}

KernelChoice explain(const GemmKernel& kernel, const GemmProblem& problem) {
  KernelChoice choice{.target = "wgsl", .tile = {1, 1, 1}};
  if (const std::optional<Tile>& tile = kernel.tile) {
    choice.tile = {tile->m, tile->n, tile->k};
    choice.reason =
        concat("of the tiles that fit this adapter, the least estimated time; ", tile->threads(),
               " threads with ", 4 * tile->quads_m, " x ", 4 * tile->quads_n, " results each");
  } else {
    choice.reason = "one thread per result: no tile serves this GEMM faster";
  }
  if (problem.k > kernel.chunk) {
    choice.reason += concat("\nk has ", ceil_div(problem.k, kernel.chunk), " splits of ",
                            kernel.chunk, ", which are added in order before the epilogue");
  }
  return choice;
}

}  // namespace tenfuse::webgpu
