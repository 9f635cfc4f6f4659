#include "cuda/gemm/gemm.hpp"

#include <mutex>
#include <unordered_map>

#include "core/fail.hpp"
#include "cuda/gemm/launch.hpp"
#include "cuda/gemm/select.hpp"
#include "platform/environment.hpp"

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

class PreparedCudaGemm final : public PreparedGemm {
 public:
  PreparedCudaGemm(Context& context, const GemmDesc& desc)
      : context_(context),
        problem_(describe(desc)),
        rules_{desc.preference, arch_ceiling()},
        config_(select_gemm(problem_, context.hardware(), rules_)) {}

  KernelChoice choice() const override {
    return explain_gemm(problem_, context_.hardware(), rules_);
  }

  void run(const GemmDesc& desc) const override {
    const Context::Scope scope(context_);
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

const GemmLauncher& launcher_for(Context& context, const GemmDesc& desc,
                                 const GemmProblem& problem) {
  thread_local std::unordered_map<LauncherKey, GemmLauncher, LauncherHash> launchers;
  const LauncherKey key{&context, desc.program.id(), desc.preference.arch,
                        desc.preference.allow_tf32, problem};
  auto found = launchers.find(key);
  if (found == launchers.end()) {
    if (launchers.size() == kMaxCachedLaunchers) launchers.clear();
    const GemmConfig config =
        select_gemm(key.problem, context.hardware(), {desc.preference, arch_ceiling()});
    found = launchers.try_emplace(key, context, desc.program, key.problem, config).first;
  }
  return found->second;
}

}  // namespace

ArchSku arch_ceiling() {
  static const ArchSku ceiling = read_ceiling();
  return ceiling;
}

void launch_gemm(Context& context, const GemmDesc& desc) {
  launcher_for(context, desc, describe(desc)).launch(desc);
}

void launch_grouped_gemm(Context& context, const GroupedGemmDesc& desc) {
  launcher_for(context, desc.gemm, describe(desc)).multiply(desc.gemm, desc.ends.data());
}

void launch_implicit_gemm(Context& context, const ImplicitGemmDesc& desc) {
  const Windows windows = make_windows(desc.images, desc.patches, desc.rows, desc.columns);
  launcher_for(context, desc.gemm, describe(desc, windows)).launch(in_patches(desc), windows);
}

std::unique_ptr<PreparedGemm> prepare_gemm(Context& context, const GemmDesc& desc) {
  return std::make_unique<PreparedCudaGemm>(context, desc);
}

}  // namespace tenfuse::cuda
