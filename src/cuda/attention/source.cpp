#include "cuda/attention/source.hpp"

#include <algorithm>
#include <bit>

#include "core/fail.hpp"
#include "cuda/runtime/codegen.hpp"

namespace tenfuse::cuda {
namespace {

constexpr std::array kPassNames = {"Forward", "QueryGradient", "KeyValueGradient", "KeyGradient",
                                   "ValueGradient"};
constexpr std::array kEntries = {"attention_forward", "attention_dq", "attention_dkdv",
                                 "attention_dk", "attention_dv"};

// The kernels' `Stride` (attention/functions.cuh).
enum class Stride { Zero, One, MinusOne, Any };
constexpr std::array kStrideNames = {"Zero", "One", "MinusOne", "Any"};

// For the batch and the heads together, for the queries and for the keys.
std::array<Stride, 3> known_strides(const ProgramArgument& input, const View& view) {
  const auto classify = [](int64_t stride) {
    using enum Stride;
    return stride == 0 ? Zero : stride == 1 ? One : stride == -1 ? MinusOne : Any;
  };
  const Strides& strides = view.strides;
  // A batch of one, whose stride may be 0, takes the kernel of any other.
  const bool is_index = input.source == InputSource::Position && strides[0] == 0 &&
                        strides[1] == 0 && (strides[2] == 0) != (strides[3] == 0);
  return {is_index ? Stride::Zero : Stride::Any, classify(strides[2]), classify(strides[3])};
}

std::string function_text(std::string_view name, const std::optional<ScoreProgram>& function,
                          bool approximates) {
  if (!function) return concat("using ", name, " = NoFunction;\n");
  std::string sources;
  const View* view = function->inputs.data();
  for (const ProgramArgument& input : function->program.inputs()) {
    const auto [head, query, key] = known_strides(input, *view++);
    const auto spell = [](Stride stride) { return kStrideNames[static_cast<int>(stride)]; };
    sources += input.source == InputSource::Accumulator
                   ? ", FromAccumulator"
                   : concat(", FromView<Stride::", spell(head), ", Stride::", spell(query),
                            ", Stride::", spell(key), ">");
  }
  return concat("namespace of_", name, " {\n", program_source(function->program, approximates),
                "}\nusing ", name, " = ScoreFunction<of_", name, "::Program", sources, ">;\n");
}

std::string tiling_text(DType dtype, const AttentionTiling& tiling) {
  const std::pair<const char*, int64_t> constants[] = {
      {"kWidth", padded_width(tiling.depth)},
      {"kValueWidth", padded_width(tiling.value_depth)},
      {"kDepth", tiling.depth},
      {"kValueDepth", tiling.value_depth},
      {"kRows", tiling.rows},
      {"kColumns", tiling.columns},
      {"kResidentStages", tiling.resident_stages},
      {"kFirstStages", tiling.first_stages},
      {"kSecondStages", tiling.second_stages},
      {"kFolded", tiling.folded},
      {"kAlignedResults", tiling.aligned_results},
      {"kSharedBytes", shared_bytes(dtype, tiling)},
  };
  std::string text = "struct Tiling {\n";
  for (const auto& [name, value] : constants) {
    text += concat("  static constexpr int ", name, " = ", value, ";\n");
  }
  return text + "};\n";
}

}  // namespace

KernelKey attention_key(const AttentionDesc& desc, const AttentionTiling& tiling) {
  KernelKey key{kEntries[static_cast<int>(tiling.pass)], {static_cast<int64_t>(desc.query.dtype)}};
  const auto shape = std::bit_cast<std::array<int64_t, sizeof(tiling) / 8>>(tiling);
  auto word = std::ranges::copy(shape, key.variant.begin() + 1).out;
  // Five bits an input, twelve inputs a word.
  const auto strides = word + 3;
  static_assert(1 + shape.size() + 3 + 3 * kMaxInputs / 12 <= KernelKey{}.variant.size());
  int inputs = 0;
  for (const auto* function : {&desc.score_mod, &desc.mask_mod, &desc.keep}) {
    *word++ = *function ? (*function)->program.id() : -1;
    if (!*function) continue;
    const View* view = (*function)->inputs.data();
    for (const ProgramArgument& input : (*function)->program.inputs()) {
      const auto [head, query, column] = known_strides(input, *view++);
      int64_t& packed = strides[inputs++ / 12];
      packed = packed << 5 | (head == Stride::Any) << 4 | static_cast<int>(query) << 2 |
               static_cast<int>(column);
    }
  }
  return key;
}

std::string attention_source(const AttentionDesc& desc, const AttentionTiling& tiling) {
  const DType dtype = desc.query.dtype;
  const int pass = static_cast<int>(tiling.pass);
  return concat("#include \"attention/functions.cuh\"\nusing Element = ", type_name(dtype),
                ";\nconstexpr Pass kPass = Pass::", kPassNames[pass], ";\n",
                function_text("ScoreMod", desc.score_mod, itemsize(dtype) == 2),
                function_text("MaskMod", desc.mask_mod, false),
                function_text("Keep", desc.keep, false), tiling_text(dtype, tiling),
                "#define TENFUSE_ENTRY ", kEntries[pass], "\n#include \"attention/",
                tiling.is_sm90 ? "sm90" : "sm80", ".cuh\"\n#include \"attention/",
                tiling.pass == AttentionPass::Forward ? "forward" : "backward", ".cuh\"\n");
}

std::string attention_helper_source(std::string_view name, DType dtype) {
  return concat("#include \"common/numeric.cuh\"\nusing Element = ", type_name(dtype),
                ";\n#include \"attention/", name, ".cuh\"\n");
}

}  // namespace tenfuse::cuda
