#include "cuda/gemm/source.hpp"

#include <bit>

#include "core/fail.hpp"
#include "cuda/gemm/blocks.hpp"
#include "cuda/runtime/codegen.hpp"

namespace tenfuse::cuda {
namespace {

// Also the name of its file.
std::string_view entry_of(GemmKernel kernel) {
  switch (kernel) {
    case GemmKernel::RegisterTiled:
      return "gemm_register_tiled";
    case GemmKernel::WarpMma:
      return "gemm_sm80";
    case GemmKernel::WarpgroupMma:
      return "gemm_sm90";
    case GemmKernel::Streaming:
    case GemmKernel::WarpgroupStreaming:
      return "gemm_streaming";
    case GemmKernel::ReduceSplits:
      break;
  }
  return "gemm_reduce_splits";
}

std::string_view access_name(Access access) {
  switch (access) {
    case Access::Row:
      return "Row";
    case Access::Column:
      return "Column";
    case Access::Dense:
      return "Dense";
    case Access::Strided:
      return "Strided";
    case Access::Accumulator:
      return "Accumulator";
    case Access::OverColumns:
      return "OverColumns";
    case Access::OverRows:
      break;
  }
  return "OverRows";
}

std::string constant(std::string_view name, int64_t value) {
  return concat("  static constexpr int ", name, " = ", value, ";\n");
}

std::string flag(std::string_view name, bool value) {
  return concat("  static constexpr bool ", name, " = ", value ? "true" : "false", ";\n");
}

std::string layout_text(std::string_view name, const OperandLayout& layout) {
  return concat("  using ", name, " = OperandLayout<", std::boolalpha, layout.k_major, ", ",
                layout.contiguous, ", ", int{layout.copy_bytes}, ">;\n");
}

std::string problem_text(const GemmProblem& problem, int batch_axes) {
  std::string accesses;
  for (const Slot& slot : problem.epilogue.slots()) {
    accesses += concat("Access::", access_name(slot.access), ", ");
  }
  return concat("struct Problem {\n  using Element = ", type_name(problem.dtype), ";\n",
                layout_text("A", problem.a), layout_text("B", problem.b),
                constant("kBatchAxes", batch_axes), flag("kHasLiveM", problem.has_live_m),
                flag("kExactWeights", problem.exact_weights), flag("kHasLiveK", problem.has_live_k),
                flag("kGroupsM", problem.grouped == GroupedAxis::M),
                flag("kGroupsK", problem.grouped == GroupedAxis::K),
                flag("kPatchesA", problem.patches == Patches::A),
                flag("kPatchesB", problem.patches == Patches::B),
                "  static constexpr Access kAccess[] = {", accesses, "};\n};\n\n");
}

std::string tiling_text(const GemmProblem& problem, const Tiling& tiling) {
  return "struct Tiling {\n" + constant("kRows", tiling.rows) +
         constant("kColumns", tiling.columns) + constant("kDepth", tiling.depth) +
         constant("kStages", tiling.stages) + flag("kUnrollEpilogue", tiling.unroll_epilogue) +
         constant("kWarpsDown", tiling.warps_down) + constant("kWarpsAcross", tiling.warps_across) +
         constant("kResidentBlocks", tiling.resident_blocks) + flag("kPingPong", tiling.ping_pong) +
         constant("kClusterDown", tiling.cluster_down) +
         constant("kClusterAcross", tiling.cluster_across) +
         constant("kLoadedRows", tiling.loaded_rows) +
         constant("kChunkColumns", tiling.chunk_columns) +
         constant("kInputBuffers", tiling.input_buffers) +
         constant("kOutputBuffers", tiling.output_buffers) +
         flag("kHalvesLastTile", halves_last_tile(problem, tiling)) +
         constant("kPaddingA", line_padding(problem.dtype, tiling, problem.a)) +
         constant("kPaddingB", line_padding(problem.dtype, tiling, problem.b)) +
         constant("kSharedBytes", shared_bytes(problem, tiling)) + "};\n\n";
}

const char* main_loop_text(const Tiling& tiling) {
  if (!is_streaming(tiling.kernel)) return "";
  return tiling.kernel == GemmKernel::Streaming ? "#include \"gemm/streaming_sm80.cuh\"\n"
                                                : "#include \"gemm/streaming_sm90.cuh\"\n";
}

int64_t packed_accesses(std::span<const Slot> slots) {
  int64_t word = 0;
  for (const Slot& slot : slots) word = word << 3 | static_cast<int64_t>(slot.access);
  return word;
}

}  // namespace

KernelKey GemmSource::key() const {
  const auto shape = std::bit_cast<std::array<int64_t, 4>>(tiling);
  return {
      entry_of(tiling.kernel),
      {program ? program->id() : -1, static_cast<int64_t>(problem.dtype), batch_axes(),
       std::bit_cast<int32_t>(problem.a), std::bit_cast<int32_t>(problem.b),
       packed_accesses(problem.epilogue.inputs()), packed_accesses(problem.epilogue.outputs()),
       shape[0], shape[1], shape[2], shape[3],
       128 * (problem.format ? static_cast<int>(*problem.format) + 1 : 0) +
           64 * problem.exact_weights + 16 * static_cast<int>(problem.patches) +
           4 * static_cast<int>(problem.grouped) + 2 * problem.has_live_m + problem.has_live_k}};
}

std::string GemmSource::text() const {
  const std::string program_text =
      program ? program_source(*program)
              : concat("using Program = StoreAccumulator<", type_name(problem.dtype), ">;\n\n");
  return concat("#include \"gemm/prelude.cuh\"\n", program_text,
                problem_text(problem, batch_axes()), tiling_text(problem, tiling),
                problem.format ? format_text(*problem.format) : "using Format = Dense;\n",
                main_loop_text(tiling), "#include \"gemm/",
                entry_of(tiling.kernel).substr(sizeof("gemm")), ".cuh\"\n");
}

GemmSource gemm_source(const Program& program, const GemmProblem& problem,
                       const GemmConfig& config) {
  return {config.splits == 1 ? std::optional(program) : std::nullopt,
          config.problem_for_tiling(problem), config.tiling};
}

GemmSource reduce_splits_source(const Program& program, const GemmProblem& problem) {
  return {program, reduction_of_splits(problem), kReduceSplitsTiling};
}

std::string peak_source(GemmKernel kernel, DType dtype) {
  return concat("#include \"common/numeric.cuh\"\nusing Element = ", type_name(dtype),
                ";\n#define TENFUSE_PEAK_OF_", entry_of(kernel), "\n#include \"gemm/peak.cuh\"\n");
}

}  // namespace tenfuse::cuda
