#include "cuda/gemm/select.hpp"

#include <algorithm>
#include <iomanip>
#include <limits>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/gemm/arguments.hpp"
#include "cuda/gemm/cost.hpp"
#include "cuda/gemm/streaming.hpp"
#include "cuda/gemm/tiles.hpp"

namespace tenfuse::cuda {
namespace {

// A split of K shorter than this spends its time on filling and draining the pipeline.
constexpr int64_t kMinStepsPerSplit = 3;
// Sizes and tile counts in the Hopper kernel are 32-bit, with room for a tile past the edge.
constexpr int64_t kMaxHopperSize = std::numeric_limits<int32_t>::max() / 2;
// An operand may be a broadcast of next to nothing, or take most of the GPU.
constexpr double kMaxCopiedBytes = 1 << 30;

bool has_arch(const Hardware& hardware, ArchSku arch) {
  if (arch == ArchSku::Sm90a) return hardware.compute_capability == 90;
  return hardware.compute_capability >= (arch == ArchSku::Sm89 ? 89 : 80);
}

bool may_use(ArchSku arch, const Hardware& hardware, const GemmRules& rules) {
  return has_arch(hardware, arch) && arch <= rules.preference.arch.value_or(rules.ceiling);
}

// Each `why_not...` is empty if there is no obstacle.
std::string why_not_tensor_cores(DType dtype, const Hardware& hardware, const GemmRules& rules) {
  if (dtype == DType::Float32 && !rules.preference.allow_tf32) {
    return "float32 runs on tensor cores only as TF32, which is not allowed";
  }
  if (is_integer(dtype) && itemsize(dtype) > 1) return concat("tensor cores take no ", dtype);
  if (is_float8(dtype) && !may_use(ArchSku::Sm89, hardware, rules)) {
    return "tensor cores take FP8 from sm89 on";
  }
  return "";
}

std::string why_not_hopper(DType dtype, const Hardware& hardware, const GemmRules& rules) {
  if (!has_arch(hardware, ArchSku::Sm90a)) return "it runs only on compute capability 9.0";
  if (!may_use(ArchSku::Sm90a, hardware, rules)) {
    return rules.preference.arch ? "another family is pinned" : "TENFUSE_CUDA_ARCH rules it out";
  }
  if (dtype == DType::Float64) return "wgmma takes no float64";
  if (rules.batch_invariant && is_floating(dtype) && itemsize(dtype) != 2) {
    return concat("it rounds ", dtype, " unlike the kernel that a misaligned batch would get");
  }
  return why_not_tensor_cores(dtype, hardware, rules);
}

std::string why_not_hopper(const GemmProblem& problem, const Hardware& hardware,
                           const GemmRules& rules) {
  if (std::string why = why_not_hopper(problem.dtype, hardware, rules); !why.empty()) return why;
  if (problem.k == 0) return "K is 0";
  if (!problem.a.mappable || !problem.b.mappable) {
    return concat("TMA cannot address ", problem.a.mappable ? "b" : "a",
                  ": its rows or columns must be contiguous, and start on 16 bytes");
  }
  if (itemsize(problem.dtype) != 2 && !(problem.a.k_major && problem.b.k_major)) {
    return concat("wgmma takes ", problem.dtype, " only in the Rcr layout");
  }
  if (problem.batch_axes > 2) return "it takes at most two batch axes";
  const int64_t groups = problem.grouped == GroupedAxis::None ? 1 : problem.batch;
  const int64_t most_tiles = problem.batch * ceil_div(problem.m, 64) * ceil_div(problem.n, 32);
  if (std::max({problem.m * groups, problem.n, problem.k * groups, most_tiles}) > kMaxHopperSize) {
    return "it takes sizes up to 2^30";
  }
  const bool has_wide_matrix = std::ranges::any_of(problem.epilogue.slots(), [](const Slot& slot) {
    return slot.access == Access::Dense && itemsize(slot.dtype) == 8;
  });
  if (has_wide_matrix) return "its epilogue takes no matrix of 8-byte elements";
  if (problem.epilogue.count(Access::Dense) > kMaxDenseSlots ||
      tilings_for(GemmKernel::WarpgroupMma, problem, hardware).empty()) {
    return "the epilogue's matrices do not fit its shared memory";
  }
  return "";
}

GemmKernel kernel_for(const GemmProblem& problem, const Hardware& hardware,
                      const GemmRules& rules) {
  const std::optional<ArchSku> pinned = rules.preference.arch;
  if (pinned && !has_arch(hardware, *pinned)) {
    fail<InvalidArgument>("gemm", "the pinned ", target_name(*pinned), " kernels do not run on ",
                          hardware.name, " (", hardware.architecture(), "); pin another or none");
  }
  const std::string why = why_not_hopper(problem, hardware, rules);
  if (why.empty()) return GemmKernel::WarpgroupMma;
  if (pinned == ArchSku::Sm90a) {
    fail<InvalidArgument>("gemm", "the pinned sm90a kernel cannot serve this GEMM: ", why,
                          "; pin another or none");
  }
  return why_not_tensor_cores(problem.dtype, hardware, rules).empty() ? GemmKernel::WarpMma
                                                                      : GemmKernel::RegisterTiled;
}

// Splits that bring the tiles up to one or two for each block that the GPU holds, or half of one.
void add_splits(GemmKernel kernel, const GemmProblem& problem, const Hardware& hardware,
                std::vector<GemmConfig>& candidates) {
  if (problem.has_live_k || problem.grouped != GroupedAxis::None) return;
  if (kernel == GemmKernel::WarpgroupMma && problem.batch_axes == 2) return;
  for (const Tiling& tiling : tilings_for(kernel, split_k(problem, 2), hardware)) {
    const int64_t tiles = tile_count(problem, tiling);
    const int64_t places =
        usable_multiprocessors(tiling, hardware) * resident_blocks(problem, tiling, hardware);
    const int64_t steps = ceil_div(problem.k, tiling.depth);
    int64_t previous = 1;
    for (const int64_t blocks : {places / 4, places / 2, places, 2 * places}) {
      const int64_t wanted = std::min(blocks / tiles, steps / kMinStepsPerSplit);
      // Rounding the splits up to whole steps may leave fewer of them.
      const int64_t splits = wanted < 2 ? 1 : ceil_div(steps, ceil_div(steps, wanted));
      if (splits > previous) candidates.push_back({tiling, previous = splits});
    }
  }
}

// The fewest blocks that need no more turns than all the multiprocessors would. The rest draw no
// power, and leave their share of the L2's bandwidth.
int64_t persistent_blocks(const GemmProblem& problem, const GemmConfig& config,
                          const Hardware& hardware) {
  const int64_t cluster = config.tiling.cluster_size();
  if (problem.grouped == GroupedAxis::M) return usable_multiprocessors(config.tiling, hardware);
  const int64_t patches = tile_count(problem, config.tiling) * config.splits / cluster;
  const int64_t turns =
      ceil_div(patches, usable_multiprocessors(config.tiling, hardware) / cluster);
  return ceil_div(patches, turns) * cluster;
}

std::vector<GemmConfig> candidates_with(CopiedOperands copied, const GemmProblem& original,
                                        const Hardware& hardware, const GemmRules& rules) {
  const GemmProblem problem = with_copied(original, copied);
  const GemmKernel kernel = kernel_for(problem, hardware, rules);
  std::vector<GemmConfig> candidates;
  for (const Tiling& tiling : tilings_for(kernel, problem, hardware))
    candidates.push_back({tiling});
  add_splits(kernel, problem, hardware, candidates);
  for (GemmConfig& config : candidates) {
    config.copied = copied;
    if (kernel == GemmKernel::WarpgroupMma)
      config.blocks = persistent_blocks(problem, config, hardware);
  }
  return candidates;
}

void add_streaming(const GemmProblem& problem, const Hardware& hardware, const GemmRules& rules,
                   std::vector<GemmConfig>& candidates) {
  if (rules.preference.arch && !problem.format) return;
  for (const GemmKernel kernel : {GemmKernel::Streaming, GemmKernel::WarpgroupStreaming}) {
    const bool has_wgmma = may_use(ArchSku::Sm90a, hardware, rules) && itemsize(problem.dtype) == 2;
    if (kernel == GemmKernel::Streaming ? has_wgmma && problem.m > 32 : !has_wgmma) continue;
    for (const Tiling& tiling : tilings_for(kernel, problem, hardware))
      candidates.push_back({tiling});
    if (!problem.is_pair) add_splits(kernel, problem, hardware, candidates);
  }
}

// In half precision `mma.sync` and `wgmma` round alike, so only the order of K has to be kept. A
// reduced row also needs the same tiles and chunks along it.
void keep_batch_invariant(const GemmProblem& problem, std::vector<GemmConfig>& candidates) {
  const bool reduces_rows = problem.epilogue.count(Access::OverColumns) > 0;
  const bool has_hopper = std::ranges::any_of(candidates, [](const GemmConfig& config) {
    return config.tiling.kernel == GemmKernel::WarpgroupMma && config.tiling.columns == 128;
  });
  std::erase_if(candidates, [&](const GemmConfig& config) {
    const Tiling& tiling = config.tiling;
    if (config.splits > 1) return true;
    if (is_streaming(tiling.kernel))
      return reduces_rows || tiling.depth > kStreamingChunk || itemsize(problem.dtype) != 2;
    return reduces_rows && (has_hopper != (tiling.kernel == GemmKernel::WarpgroupMma) ||
                            tiling.columns != (has_hopper ? 128 : 64));
  });
  if (!reduces_rows) return;
  for (GemmConfig& config : candidates) config.tiling.chunk_columns = 32;
}

// The operands that keep tensor cores from their fastest loads.
CopiedOperands misaligned(const GemmProblem& problem, const Hardware& hardware,
                          const GemmRules& rules) {
  if (problem.k == 0 || problem.grouped != GroupedAxis::None) return {};
  const CopiedOperands may = {problem.patches != Patches::A, problem.patches != Patches::B};
  const GemmKernel kernel = kernel_for(with_copied(problem, may), hardware, rules);
  if (kernel == GemmKernel::RegisterTiled) return {};
  const auto is_slow = [&](const OperandLayout& layout) {
    return kernel == GemmKernel::WarpgroupMma ? !layout.mappable : layout.copy_bytes < 16;
  };
  return {may.a && is_slow(problem.a), may.b && is_slow(problem.b)};
}

// From the fastest to the slowest.
std::vector<std::pair<GemmCost, GemmConfig>> ranked(const GemmProblem& problem,
                                                    const Hardware& hardware,
                                                    const GemmRules& rules) {
  std::vector<std::pair<GemmCost, GemmConfig>> ranking;
  for (const GemmConfig& config : gemm_candidates(problem, hardware, rules)) {
    ranking.emplace_back(estimate_cost(problem, config, hardware), config);
  }
  std::ranges::stable_sort(ranking, {}, [](const auto& entry) { return entry.first.seconds; });
  return ranking;
}

ArchSku arch_of(GemmKernel kernel, DType dtype) {
  if (kernel == GemmKernel::WarpgroupMma || kernel == GemmKernel::WarpgroupStreaming)
    return ArchSku::Sm90a;
  return kernel == GemmKernel::WarpMma && is_float8(dtype) ? ArchSku::Sm89 : ArchSku::Sm80;
}

std::string microseconds(double seconds) {
  return concat(std::fixed, std::setprecision(1), seconds * 1e6, " us");
}

}  // namespace

std::string_view target_name(ArchSku arch) {
  switch (arch) {
    case ArchSku::Sm80:
      return "sm80";
    case ArchSku::Sm89:
      return "sm89";
    case ArchSku::Sm90a:
      break;
  }
  return "sm90a";
}

GemmKernel fastest_kernel(DType dtype, const Hardware& hardware, const GemmRules& rules) {
  if (why_not_hopper(dtype, hardware, rules).empty()) return GemmKernel::WarpgroupMma;
  return why_not_tensor_cores(dtype, hardware, rules).empty() ? GemmKernel::WarpMma
                                                              : GemmKernel::RegisterTiled;
}

std::vector<GemmConfig> gemm_candidates(const GemmProblem& problem, const Hardware& hardware,
                                        const GemmRules& rules) {
  std::vector<GemmConfig> candidates;
  if (!problem.format && !problem.is_pair) {
    candidates = candidates_with({}, problem, hardware, rules);
    const CopiedOperands copied = misaligned(problem, hardware, rules);
    if (copied.any() &&
        (copied_bytes(problem, copied) <= kMaxCopiedBytes || rules.batch_invariant)) {
      const std::vector<GemmConfig> more = candidates_with(copied, problem, hardware, rules);
      candidates.insert(candidates.end(), more.begin(), more.end());
    }
  }
  add_streaming(problem, hardware, rules, candidates);
  if (rules.batch_invariant && is_floating(problem.dtype))
    keep_batch_invariant(problem, candidates);
  // Hopper's kernel may have no tile of that width for the epilogue. The others always have theirs.
  if (candidates.empty() && !problem.format && !problem.is_pair)
    return gemm_candidates(problem, hardware,
                           {{.allow_tf32 = rules.preference.allow_tf32}, ArchSku::Sm80, true});
  return candidates;
}

GemmConfig select_gemm(const GemmProblem& problem, const Hardware& hardware,
                       const GemmRules& rules) {
  return ranked(problem, hardware, rules).front().second;
}

std::optional<GemmConfig> select_streaming(const GemmProblem& problem, const Hardware& hardware,
                                           const GemmRules& rules) {
  const auto ranking = ranked(problem, hardware, rules);
  if (ranking.empty()) return std::nullopt;
  GemmProblem other = problem;
  other.is_pair = false;
  double seconds = 0;
  if (problem.is_pair) {
    if (problem.format && !select_streaming(other, hardware, rules)) return std::nullopt;
    seconds = 2 * ranked(other, hardware, rules).front().first.seconds;
  } else {
    other.format.reset();
    other.b = {};
    other.b_pitch_alignment = pitch_alignment(problem.k * itemsize(problem.dtype));
    seconds = dequantize_seconds(problem, hardware) +
              ranked(other, hardware, rules).front().first.seconds;
  }
  const auto& [cost, config] = ranking.front();
  return cost.seconds <= seconds ? std::optional(config) : std::nullopt;
}

KernelChoice explain_gemm(const GemmProblem& problem, const Hardware& hardware,
                          const GemmRules& rules) {
  const auto ranking = ranked(problem, hardware, rules);
  const auto& [cost, config] = ranking.front();
  const Tiling& tiling = config.tiling;
  std::string reason =
      concat(config, "\n", tile_count(problem, tiling) * config.splits, " tiles on ",
             hardware.multiprocessors, " multiprocessors, with ",
             ceil_div(shared_bytes(config.problem_for_tiling(problem), tiling), 1024),
             " KiB of shared memory a block\nestimated ", microseconds(cost.seconds), ", bound by ",
             cost.is_memory_bound ? "memory" : "arithmetic", ": the best of ", ranking.size(),
             " candidates");
  if (ranking.size() > 1) {
    reason +=
        concat("\nnext, at ", microseconds(ranking[1].first.seconds), ": ", ranking[1].second);
  }
  const std::string why_not =
      tiling.kernel == GemmKernel::RegisterTiled
          ? why_not_tensor_cores(problem.dtype, hardware, rules)
          : why_not_hopper(with_copied(problem, config.copied), hardware, rules);
  if (!why_not.empty()) {
    reason +=
        concat(tiling.kernel == GemmKernel::WarpMma ? "\nnot the sm90a kernel: " : "\n", why_not);
  }
  const ArchSku arch = rules.preference.arch.value_or(arch_of(tiling.kernel, problem.dtype));
  return {.arch = arch,
          .target = std::string(target_name(arch)),
          .tile = {tiling.rows, tiling.columns, tiling.depth},
          .reason = reason};
}

}  // namespace tenfuse::cuda
