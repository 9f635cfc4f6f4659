#include <gmock/gmock.h>

#include <set>

#include "cuda/gemm/operand_copy.hpp"
#include "cuda/gemm/select.hpp"
#include "cuda/gemm/source.hpp"
#include "cuda/gemm_cases.hpp"
#include "cuda/support.hpp"
#include "platform/environment.hpp"

namespace tenfuse::test {
namespace {

using cuda::GemmKernel;
using cuda::Hardware;
using enum DType;
using enum EpilogueCase;
using enum LayoutSku;

struct Target {
  const Hardware* gpu;
  GemmCase gemm;
  bool allow_tf32 = false;
  GroupedAxis grouped = GroupedAxis::None;
  /// Whether the matrices written have rows of odd length.
  bool odd_outputs = false;
};

std::ostream& operator<<(std::ostream& stream, const Target& target) {
  return stream << target.gpu->name << ' ' << target.gemm;
}

std::vector<Target> targets() {
  return {
      {&kH100, {BFloat16, Rcr, Layer, 8192, 3072, 768}},
      {&kH100, {BFloat16, Rcr, Layer, 8192, 768, 3072}},
      {&kH100, {BFloat16, Rcr, Inference, 8192, 3072, 768}},
      {&kH100, {BFloat16, Rcr, Statistics, 8192, 3072, 768}},
      {&kH100, {Float16, Rcr, Bare, 4096, 4096, 4096}},
      {&kH100, {BFloat16, Rrr, Gradient, 8192, 3072, 768}},
      {&kH100, {BFloat16, Rrr, Gate, 8192, 5632, 2048}},
      {&kH100, {BFloat16, Crr, Layer, 256, 256, 65536}},
      {&kH100, {Float16, Ccr, Mixed, 2048, 2048, 512, {4, 2}}},
      {&kH100, {BFloat16, Rcr, Layer, 16, 4096, 4096}},
      {&kH100, {Float8E4M3FN, Rcr, Layer, 8192, 8192, 8192}},
      {&kH100, {Int8, Rcr, Bare, 4096, 4096, 4096}},
      {&kH100, {Float32, Rcr, Layer, 4096, 4096, 4096}, true},
      {&kH100, {Float32, Rcr, Layer, 4096, 4096, 4096}},
      {&kH100, {Float64, Rrr, Bare, 4096, 4096, 4096}},
      {&kH100, {BFloat16, Rcr, Layer, 1024, 1536, 2048, {64}}, false, GroupedAxis::M},
      {&kH100, {BFloat16, Crr, Bare, 1536, 2048, 1024, {64}}, false, GroupedAxis::K},
      {&kH100, {BFloat16, Rcr, Inference, 8192, 3072, 768}, false, GroupedAxis::None, true},
      {&kA100, {BFloat16, Rcr, Layer, 4096, 4096, 4096}},
      {&kA100, {Float16, Crr, Gradient, 4096, 4096, 4096}},
      {&kA100, {Float32, Rrr, Bare, 4096, 4096, 4096}, true},
      {&kA100, {Float64, Ccr, Bare, 4096, 4096, 4096}},
      {&kA100, {UInt8, Rrr, Bare, 4096, 4096, 4096}},
      {&kA100, {Float8E5M2, Rcr, Bare, 256, 256, 256}},
      {&kA100, {Int64, Rrr, Bare, 1024, 1024, 1024}},
      {&kL4, {Float8E4M3FN, Rcr, Layer, 4096, 4096, 4096}},
      {&kRtx4090, {Float32, Crr, Mixed, 1024, 1024, 1024, {2, 2, 2}}},
      {&kRtx4090, {Float16, Rrr, Gate, 4096, 4096, 4096}},
  };
}

void compile_target(const Target& target, bool every_candidate) {
  const GemmInstance small({target.gemm.dtype, target.gemm.layout, target.gemm.epilogue}, {});
  const Program program = small.desc().program;
  cuda::GemmProblem problem = problem_of(target.gemm);
  problem.grouped = target.grouped;
  for (cuda::Slot& slot :
       std::span(problem.epilogue.storage).subspan(problem.epilogue.input_count)) {
    if (target.odd_outputs && slot.access == cuda::Access::Dense)
      slot.access = cuda::Access::Strided;
  }
  const cuda::GemmRules rules{{.allow_tf32 = target.allow_tf32}};
  const std::vector<cuda::GemmConfig> configs =
      every_candidate ? cuda::gemm_candidates(problem, *target.gpu, rules)
                      : std::vector{cuda::select_gemm(problem, *target.gpu, rules)};
  std::set<std::string> sources;
  for (const cuda::GemmConfig& config : configs) {
    sources.insert(cuda::gemm_source(program, problem, config).text());
    if (config.splits > 1) sources.insert(cuda::reduce_splits_source(program, problem).text());
  }
  const std::vector<std::string> list(sources.begin(), sources.end());
  in_parallel(list.size(), [&](size_t i) { expect_compiles_cleanly(list[i], *target.gpu); });
}

using GemmCompile = NeedsNvrtc;

TEST_F(GemmCompile, TheChosenKernelOfEveryFamilyKeepsToItsRegisters) {
  const std::vector<Target> all = targets();
  in_parallel(all.size(), [&](size_t i) {
    SCOPED_TRACE(all[i]);
    compile_target(all[i], false);
  });
}

TEST_F(GemmCompile, TheOldestNvrtcOverlapsHoppersWgmmas) {
  if (!platform::environment_variable("TENFUSE_TEST_OLDEST_NVRTC")) {
    GTEST_SKIP() << "for scripts/test-oldest-nvrtc.sh";
  }
  // Both schedules, and both main loops.
  const Target some[] = {{&kH100, {BFloat16, Rcr, Layer, 8192, 3072, 768}},
                         {&kH100, {Float16, Rcr, Bare, 4096, 4096, 4096}},
                         {&kH100, {Float8E4M3FN, Rcr, Layer, 8192, 8192, 8192}}};
  in_parallel(std::size(some), [&](size_t i) { compile_target(some[i], false); });
}

class GemmCompileAll : public NeedsNvrtc, public testing::WithParamInterface<Target> {};

TEST_P(GemmCompileAll, EveryCandidateKeepsToItsRegisters) {
  if (!platform::environment_variable("TENFUSE_TEST_FULL")) {
    GTEST_SKIP() << "compiles hundreds of kernels: set TENFUSE_TEST_FULL=1";
  }
  compile_target(GetParam(), true);
}

INSTANTIATE_TEST_SUITE_P(, GemmCompileAll, testing::ValuesIn(targets()));

TEST_F(GemmCompile, TheCopyOfAnOperandCompiles) {
  for (const int bytes : {1, 2, 4, 8}) {
    expect_compiles_cleanly(cuda::operand_copy_source(bytes), bytes % 4 == 0 ? kA100 : kH100);
  }
}

TEST_F(GemmCompile, ThePeakLoopOfEveryFamilyCompiles) {
  expect_compiles_cleanly(cuda::peak_source(GemmKernel::WarpgroupMma, BFloat16), kH100);
  expect_compiles_cleanly(cuda::peak_source(GemmKernel::WarpMma, Float16), kA100);
  expect_compiles_cleanly(cuda::peak_source(GemmKernel::WarpMma, Float64), kH100);
  expect_compiles_cleanly(cuda::peak_source(GemmKernel::RegisterTiled, Float32), kL4);
}

}  // namespace
}  // namespace tenfuse::test
