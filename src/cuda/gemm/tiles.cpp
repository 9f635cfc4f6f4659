#include "cuda/gemm/tiles.hpp"

#include <algorithm>
#include <optional>

#include "core/arithmetic.hpp"
#include "cuda/gemm/streaming.hpp"

namespace tenfuse::cuda {
namespace {

// What the driver keeps of a multiprocessor's shared memory for each block.
constexpr int64_t kReservedSharedBytes = 1024;
constexpr int64_t kRegistersPerMultiprocessor = 1 << 16;
constexpr int16_t kMinStages = 3;

// ---- A block for each tile ----

struct BlockShape {
  int16_t rows, columns, warps_down, warps_across, resident_blocks;
};

constexpr std::array<BlockShape, 5> kRegisterTiledShapes = {{
    {128, 128, 4, 2, 2},
    {128, 64, 2, 2, 3},
    {64, 64, 2, 2, 3},
    {16, 128, 1, 4, 3},
    {32, 32, 2, 1, 6},
}};

constexpr std::array<BlockShape, 7> kWarpMmaShapes = {{
    {128, 256, 2, 4, 1},
    {128, 128, 2, 2, 2},
    {128, 128, 2, 4, 1},
    {128, 64, 2, 2, 2},
    {64, 64, 2, 2, 3},
    {16, 64, 1, 4, 3},
    {32, 32, 2, 2, 3},
}};

// Accumulators may take half of a thread's registers, or less where copies or fragments pass
// through the rest a byte at a time.
bool fits_registers(const GemmProblem& problem, const Tiling& tiling) {
  const int64_t bytes = itemsize(problem.dtype);
  const int64_t words = tiling.rows * tiling.columns * itemsize(compute_type(problem.dtype)) / 4;
  const bool whole_lines = problem.a.copy_bytes == 16 && problem.b.copy_bytes == 16;
  const bool k_major = problem.a.k_major && problem.b.k_major;
  const bool is_lean = tiling.kernel == GemmKernel::RegisterTiled
                           ? bytes == 4 && problem.a.contiguous && problem.b.contiguous &&
                                 problem.patches != Patches::A
                           : whole_lines && (bytes > 1 || (k_major && is_integer(problem.dtype)));
  return words * tiling.resident_blocks <= kRegistersPerMultiprocessor * (is_lean ? 4 : 3) / 8;
}

// The deepest pipeline that leaves room for all the resident blocks, else for one.
std::optional<Tiling> fit_block(Tiling tiling, const GemmProblem& problem,
                                const Hardware& hardware) {
  const bool is_mma = tiling.kernel == GemmKernel::WarpMma;
  const int64_t share = hardware.shared_bytes_per_multiprocessor / tiling.resident_blocks;
  for (const int64_t room : {share - kReservedSharedBytes, hardware.shared_bytes_per_block}) {
    for (const int64_t depth_bytes : {128, 64}) {
      tiling.depth = static_cast<int16_t>(is_mma ? depth_bytes / itemsize(problem.dtype) : 16);
      for (tiling.stages = 4; tiling.stages >= kMinStages; --tiling.stages) {
        if (shared_bytes(problem, tiling) <= std::min(room, hardware.shared_bytes_per_block)) {
          return tiling;
        }
      }
    }
  }
  return std::nullopt;
}

void add_block_tilings(GemmKernel kernel, std::span<const BlockShape> shapes,
                       const GemmProblem& problem, const Hardware& hardware,
                       std::vector<Tiling>& tilings) {
  for (const BlockShape& shape : shapes) {
    const Tiling tiling{.kernel = kernel,
                        .rows = shape.rows,
                        .columns = shape.columns,
                        .unroll_epilogue = unrolls_block_epilogue(problem.epilogue),
                        .warps_down = shape.warps_down,
                        .warps_across = shape.warps_across,
                        .resident_blocks = shape.resident_blocks};
    if (!fits_registers(problem, tiling)) continue;
    if (const auto fitted = fit_block(tiling, problem, hardware)) tilings.push_back(*fitted);
  }
}

// ---- Hopper ----

struct HopperShape {
  int16_t rows, columns;
  bool ping_pong;
  int16_t depth_bytes = 128;
  /// The only problems that it is for, if not all.
  Patches only = Patches::None;
};

constexpr std::array<HopperShape, 19> kHopperShapes = {{
    {128, 192, true},
    {128, 160, true},
    {128, 128, true},
    {192, 96, true},
    {64, 256, true},
    {64, 128, true},
    {64, 128, true, 256},
    {64, 64, true, 256},
    {64, 32, true, 512},
    {256, 160, false},
    {256, 128, false},
    {128, 256, false},
    {128, 192, false},
    {128, 160, false},
    {128, 128, false},
    {128, 96, false},
    {128, 64, false, 256},
    // For convolutions into 64 channels.
    {256, 64, true, 128, Patches::A},
    {64, 192, true, 128, Patches::B},
}};

struct Buffering {
  int16_t inputs, outputs;
};

// From the fastest epilogue to the smallest.
constexpr std::array<Buffering, 3> kBufferings = {{{2, 2}, {2, 1}, {1, 1}}};

// Loads that are this far ahead hide the latency of memory.
constexpr int64_t kAmpleStageBytes = 160 << 10;
constexpr int64_t kMaxHopperStages = 24;
// An unrolled epilogue of more instructions than this takes over a second to compile.
constexpr int64_t kMaxUnrolledInstructions = 5600;

int64_t accumulators_per_thread(const Tiling& tiling) {
  return tiling.epilogue_rows() * tiling.columns / 128;
}

bool unrolls_hopper_epilogue(const EpilogueShape& epilogue, const Tiling& tiling) {
  const int64_t staged = std::ranges::count_if(epilogue.outputs(), is_staged);
  const int64_t each = epilogue.instructions + 2 * epilogue.output_count + 4 * staged;
  return epilogue.count(Access::Strided) == staged &&
         each * accumulators_per_thread(tiling) <= kMaxUnrolledInstructions;
}

// A consumer has 240 registers, of which addresses and counters take about 20.
bool fits_hopper_registers(const GemmProblem& problem, const Tiling& tiling) {
  const int64_t per_chunk = tiling.chunk_columns / 2;
  int64_t epilogue = tiling.unroll_epilogue ? 0 : per_chunk + 16;
  for (const Slot& slot : problem.epilogue.slots()) {
    if (slot.access == Access::Accumulator) continue;
    const int64_t bytes = itemsize(slot.dtype);
    const int64_t widened = itemsize(compute_type(slot.dtype));
    epilogue += slot.access == Access::Dense     ? per_chunk * std::max<int64_t>(bytes, 2) / 4
                : slot.access == Access::Strided ? per_chunk * widened / 2
                                                 : widened;
  }
  // One reduction's terms take the place of the chunk's accumulators. Another's need their own.
  const int reduced =
      problem.epilogue.count(Access::OverColumns) + problem.epilogue.count(Access::OverRows);
  if (problem.epilogue.count(Access::OverColumns) > 0) epilogue += per_chunk * (reduced - 1);
  // So many matrices' addresses no longer fit among those 20.
  if (problem.epilogue.count(Access::Dense) > 4) epilogue += 16;
  // Finding a group or a patch takes registers, which the producer gets from the consumers.
  if (problem.grouped != GroupedAxis::None || problem.patches != Patches::None) epilogue += 10;
  const int64_t main_loop = is_float8(problem.dtype) ? tiling.columns / 2 : 0;
  // The smallest tile has to serve whatever is left.
  const int64_t accumulators = accumulators_per_thread(tiling);
  return accumulators == 16 || accumulators + std::max(epilogue, main_loop) <= 220;
}

// A chunk's rows are at most as wide as the widest swizzle.
bool takes_its_chunks(const GemmProblem& problem, const Tiling& tiling) {
  const int columns = tiling.chunk_columns;
  return tiling.columns % columns == 0 &&
         std::ranges::all_of(problem.epilogue.slots(),
                             [&](const Slot& slot) {
                               return (slot.access != Access::Dense && !is_staged(slot)) ||
                                      columns * itemsize(slot.dtype) <= 128;
                             }) &&
         (columns == 32 || tiling.unroll_epilogue);
}

bool has_ample_stages(const GemmProblem& problem, const Tiling& tiling) {
  return tiling.stages >= 4 && tiling.stages * stage_bytes(problem, tiling) >= kAmpleStageBytes;
}

// The fastest buffering that leaves ample stages, else the one that leaves the most.
std::optional<Tiling> fit_hopper(Tiling tiling, const GemmProblem& problem,
                                 const Hardware& hardware) {
  if (!takes_its_chunks(problem, tiling) || !fits_hopper_registers(problem, tiling)) return {};
  const int64_t stage = stage_bytes(problem, tiling);
  std::optional<Tiling> best;
  for (const Buffering& buffering : kBufferings) {
    tiling.input_buffers = buffering.inputs;
    tiling.output_buffers = buffering.outputs;
    tiling.stages = std::min(hardware.shared_bytes_per_block / stage, kMaxHopperStages);
    while (tiling.stages > 0 && shared_bytes(problem, tiling) > hardware.shared_bytes_per_block) {
      --tiling.stages;
    }
    if (tiling.stages >= (best ? best->stages + 1 : kMinStages)) best = tiling;
    if (best && has_ample_stages(problem, *best)) break;
  }
  return best;
}

// Wide chunks are faster, so narrow ones are worth a look only where they leave more stages.
std::vector<Tiling> fit_each_chunk_width(Tiling tiling, const GemmProblem& problem,
                                         const Hardware& hardware) {
  std::vector<Tiling> fitted;
  for (const int16_t columns : {64, 32}) {
    tiling.chunk_columns = columns;
    const std::optional<Tiling> found = fit_hopper(tiling, problem, hardware);
    if (!found || (!fitted.empty() && found->stages <= fitted[0].stages)) continue;
    fitted.push_back(*found);
    if (has_ample_stages(problem, *found)) break;
  }
  return fitted;
}

void add_hopper_tilings(const GemmProblem& problem, const Hardware& hardware,
                        std::vector<Tiling>& tilings) {
  for (const HopperShape& shape : kHopperShapes) {
    // In FP8 a consumer leaves the tensor cores idle while it adds, so both must be multiplying.
    if (is_float8(problem.dtype) && shape.ping_pong && shape.columns > 64) continue;
    if (shape.only != Patches::None && shape.only != problem.patches) continue;
    // A strip of patches holds one tap.
    if (problem.patches == Patches::B && shape.columns % kStripRows != 0) continue;
    const bool is_short = shape.rows == 64 && problem.m <= 16 && problem.a.k_major &&
                          problem.grouped != GroupedAxis::M;
    Tiling tiling{.kernel = GemmKernel::WarpgroupMma,
                  .rows = shape.rows,
                  .columns = shape.columns,
                  .depth = static_cast<int16_t>(shape.depth_bytes / itemsize(problem.dtype)),
                  .ping_pong = shape.ping_pong,
                  .loaded_rows = is_short ? int16_t{16} : shape.rows};
    tiling.unroll_epilogue = unrolls_hopper_epilogue(problem.epilogue, tiling);
    for (const Tiling& fitted : fit_each_chunk_width(tiling, problem, hardware)) {
      tilings.push_back(fitted);
      // A small tile's steps are too short to wait for another block in.
      if (shape.rows * shape.columns < 128 * 128 || shape.rows == 64) continue;
      if (problem.n > shape.columns) tilings.emplace_back(fitted).cluster_across = 2;
      if (problem.m <= shape.rows) continue;
      Tiling taller = fitted;
      taller.cluster_down = 2;
      tilings.push_back(taller);
      if (problem.n > shape.columns) tilings.emplace_back(taller).cluster_across = 2;
    }
  }
}

}  // namespace

// Four rows at once hide the latency of a few inputs, but quadruple the program's code.
bool unrolls_block_epilogue(const EpilogueShape& epilogue) {
  int64_t words = 0;
  for (const Slot& slot : epilogue.slots()) {
    if (slot.access != Access::Accumulator) words += itemsize(compute_type(slot.dtype)) / 4;
  }
  return epilogue.instructions <= 40 && words <= 4 && epilogue.count(Access::Strided) == 0;
}

std::vector<Tiling> tilings_for(GemmKernel kernel, const GemmProblem& problem,
                                const Hardware& hardware) {
  if (is_streaming(kernel)) return streaming_tilings(kernel, problem, hardware);
  std::vector<Tiling> tilings;
  if (kernel == GemmKernel::WarpgroupMma) {
    add_hopper_tilings(problem, hardware, tilings);
    std::erase_if(tilings,
                  [&](const Tiling& each) { return usable_multiprocessors(each, hardware) == 0; });
  } else if (kernel == GemmKernel::WarpMma) {
    add_block_tilings(kernel, kWarpMmaShapes, problem, hardware, tilings);
  } else {
    add_block_tilings(kernel, kRegisterTiledShapes, problem, hardware, tilings);
  }
  return tilings;
}

int64_t tile_count(const GemmProblem& problem, const Tiling& tiling) {
  const int64_t patch = int64_t{tiling.rows} * tiling.cluster_down;
  // On average, uneven groups leave half of their last patch empty.
  const int64_t down = problem.grouped == GroupedAxis::M
                           ? ceil_div(problem.batch * std::max(problem.m + patch / 2, patch), patch)
                           : problem.batch * ceil_div(problem.m, patch);
  return down * tiling.cluster_down *
         round_up(ceil_div(problem.n, tiling.columns), tiling.cluster_across);
}

int64_t usable_multiprocessors(const Tiling& tiling, const Hardware& hardware) {
  const int64_t cluster = tiling.cluster_size();
  // A cluster lies within one group of multiprocessors, and most groups have an odd pair left over.
  const int64_t usable =
      cluster > 2 ? hardware.multiprocessors * 10 / 11 : hardware.multiprocessors;
  return usable / cluster * cluster;
}

int64_t resident_blocks(const GemmProblem& problem, const Tiling& tiling,
                        const Hardware& hardware) {
  if (tiling.kernel == GemmKernel::WarpgroupMma) return 1;
  const int64_t each = shared_bytes(problem, tiling) + kReservedSharedBytes;
  return std::clamp<int64_t>(hardware.shared_bytes_per_multiprocessor / each, 1,
                             tiling.resident_blocks);
}

}  // namespace tenfuse::cuda
