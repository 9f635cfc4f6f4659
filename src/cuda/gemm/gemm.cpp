#include "cuda/gemm/gemm.hpp"

#include <mutex>
#include <unordered_map>

#include "backend/blocks.hpp"
#include "core/fail.hpp"
#include "cuda/gemm/blocks.hpp"
#include "cuda/gemm/launch.hpp"
#include "cuda/gemm/select.hpp"
#include "platform/environment.hpp"
#include "tenfuse/decoding_descriptors.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cuda {
namespace {

// A program that goes through more shapes than this selects again, but compiles nothing again.
constexpr size_t kMaxCachedLaunchers = 4096;

ArchSku read_ceiling() {
  const std::string text = platform::environment_variable("TENFUSE_CUDA_ARCH").value_or("sm90a");
  for (const ArchSku arch : {ArchSku::Sm80, ArchSku::Sm89, ArchSku::Sm90a}) {
    if (text == target_name(arch)) return arch;
  }
  fail<InvalidArgument>("gemm", "TENFUSE_CUDA_ARCH is \"", text, "\"; use sm80, sm89 or sm90a");
}

struct LauncherKey {
  const Context* context;
  int64_t program;
  std::optional<ArchSku> pinned;
  bool allow_tf32;
  bool batch_invariant;
  GemmProblem problem;

  bool operator==(const LauncherKey&) const = default;
};

struct LauncherHash {
  size_t operator()(const LauncherKey& key) const {
    size_t hash = key.program;
    for (const int64_t size : {key.problem.m, key.problem.n, key.problem.k, key.problem.batch}) {
      hash = hash * 1000003 + size;
    }
    return hash;
  }
};

GemmRules rules_for(const GemmDesc& desc) {
  return {desc.preference, arch_ceiling(), get_batch_invariant()};
}

// Null only for a pair, or a quantized B, that no kernel should take as it is.
const GemmLauncher* launcher_for(Context& context, const GemmDesc& desc,
                                 const GemmProblem& problem) {
  thread_local std::unordered_map<LauncherKey, std::optional<GemmLauncher>, LauncherHash> launchers;
  const LauncherKey key{&context,
                        desc.program.id(),
                        desc.preference.arch,
                        desc.preference.allow_tf32,
                        get_batch_invariant(),
                        problem};
  auto found = launchers.find(key);
  if (found == launchers.end()) {
    if (launchers.size() == kMaxCachedLaunchers) launchers.clear();
    const std::optional<GemmConfig> config =
        problem.format || problem.is_pair
            ? select_streaming(problem, context.hardware(), rules_for(desc))
            : select_gemm(problem, context.hardware(), rules_for(desc));
    std::optional<GemmLauncher> launcher;
    if (config) launcher.emplace(context, desc.program, problem, *config);
    found = launchers.emplace(key, std::move(launcher)).first;
  }
  return found->second ? &*found->second : nullptr;
}

// A GEMM as the kernels take it: a quantized B is its bytes.
struct Unwrapped {
  GemmDesc desc;
  std::optional<QuantFormat> format;

  explicit Unwrapped(const GemmDesc& given) : desc(given) {
    if (!has_blocks(given.b)) return;
    format = given.b.storage->blocks()->format;
    desc.b = bytes_of(given.b);
  }

  const GemmLauncher* launcher(Context& context, GemmProblem problem) const {
    problem.format = format;
    problem.exact_weights = format && get_batch_invariant();
    return launcher_for(context, desc, problem);
  }
};

// Whether B is dense, or has its blocks along K, in lines that a tile reaches by 32-bit offsets.
bool is_readable(const GemmDesc& desc) {
  return !has_blocks(desc.b) ||
         (desc.b.strides[-2] == 1 && desc.k() > 1 && desc.b.strides[-1] <= 1 << 22);
}

const GemmLauncher* pair_launcher(Context& context, const Unwrapped& first,
                                  const Unwrapped& second) {
  const View &one = first.desc.b, &other = second.desc.b;
  if (first.format != second.format || first.desc.a.shape.size() != 2 ||
      second.desc.a.shape.size() != 2 || one.strides != other.strides ||
      (reinterpret_cast<intptr_t>(one.data()) - reinterpret_cast<intptr_t>(other.data())) % 16 !=
          0) {
    return nullptr;
  }
  GemmProblem problem = describe(second.desc);
  problem.is_pair = true;
  return second.launcher(context, problem);
}

class PreparedCudaGemm final : public PreparedGemm {
 public:
  PreparedCudaGemm(Context& context, const GemmDesc& desc)
      : context_(context),
        problem_(describe(desc)),
        rules_(rules_for(desc)),
        config_(select_gemm(problem_, context.hardware(), rules_)) {}

  KernelChoice choice() const override {
    return explain_gemm(problem_, context_.hardware(), rules_);
  }

  void run(const GemmDesc& desc) const override {
    const Context::Scope scope(context_);
    if (get_batch_invariant()) return launch_gemm(context_, desc);
    launcher(desc.program).launch(desc);
  }

 private:
  const GemmLauncher& launcher(const Program& program) const {
    const std::lock_guard lock(mutex_);
    return launcher_ ? *launcher_ : launcher_.emplace(context_, program, problem_, config_);
  }

  Context& context_;
  GemmProblem problem_;
  GemmRules rules_;
  GemmConfig config_;
  mutable std::mutex mutex_;
  mutable std::optional<GemmLauncher> launcher_;
};

}  // namespace

ArchSku arch_ceiling() {
  static const ArchSku ceiling = read_ceiling();
  return ceiling;
}

void launch_gemm(Context& context, const GemmDesc& desc) {
  if (!has_blocks(desc.b)) return launcher_for(context, desc, describe(desc))->launch(desc);
  if (is_readable(desc)) {
    const Unwrapped gemm(desc);
    if (const GemmLauncher* launcher = gemm.launcher(context, describe(gemm.desc)))
      return launcher->launch(gemm.desc);
  }
  run_dequantized_in_parts(desc, [&](const GemmDesc& dense) { launch_gemm(context, dense); });
}

void launch_grouped_gemm(Context& context, const GroupedGemmDesc& desc) {
  if (is_readable(desc.gemm)) {
    const Unwrapped gemm(desc.gemm);
    if (const GemmLauncher* launcher =
            gemm.launcher(context, describe(GroupedGemmDesc{gemm.desc, desc.axis, desc.ends}))) {
      return launcher->multiply(gemm.desc, desc.ends.data());
    }
  }
  run_dequantized(desc.gemm, [&](const GemmDesc& dense) {
    launch_grouped_gemm(context, {dense, desc.axis, desc.ends});
  });
}

bool takes_gemm_pair(Context& context, const GemmPairDesc& desc) {
  return is_readable(desc.first) && is_readable(desc.second) &&
         pair_launcher(context, Unwrapped(desc.first), Unwrapped(desc.second)) != nullptr;
}

void launch_gemm_pair(Context& context, const GemmPairDesc& desc) {
  const Unwrapped first(desc.first), second(desc.second);
  pair_launcher(context, first, second)->multiply(second.desc, nullptr, {}, &first.desc);
}

void launch_implicit_gemm(Context& context, const ImplicitGemmDesc& desc) {
  const Windows windows = make_windows(desc.images, desc.patches, desc.rows, desc.columns);
  launcher_for(context, desc.gemm, describe(desc, windows))->launch(in_patches(desc), windows);
}

std::unique_ptr<PreparedGemm> prepare_gemm(Context& context, const GemmDesc& desc) {
  return std::make_unique<PreparedCudaGemm>(context, desc);
}

}  // namespace tenfuse::cuda
