// Every tiling of every kernel, forced in turn. The conformance suite sees only those that the
// selector picks for its sizes.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "cuda/gemm/launch.hpp"
#include "cuda/gemm/select.hpp"
#include "cuda/gemm_cases.hpp"
#include "cuda/support.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

using cuda::GemmConfig;
using enum EpilogueCase;
using enum LayoutSku;

cuda::Context& context() {
  static auto* const instance = new cuda::Context(0);
  return *instance;
}

cuda::GemmLauncher launcher_for(const GemmDesc& desc, const GemmConfig& config) {
  const cuda::Context::Scope scope(context());
  return {context(), desc.program, cuda::describe(desc), config};
}

void launch(const GemmDesc& desc, const GemmConfig& config) {
  const cuda::Context::Scope scope(context());
  launcher_for(desc, config).launch(desc);
}

// A GEMM with the kernel family that is to run it.
struct Variant {
  ArchSku ceiling;
  GemmCase gemm;
  bool allow_tf32 = true;
  /// Only every so many candidates are run, where other variants cover the rest.
  size_t stride = 1;
  bool loops_epilogue = false;
};

std::ostream& operator<<(std::ostream& stream, const Variant& variant) {
  return stream << cuda::target_name(variant.ceiling) << ' ' << variant.gemm;
}

// Each tiling whole, and two splits of K, on so few blocks that each has several tiles. Those that
// copy an operand first have a test of their own.
std::vector<GemmConfig> configs_of(const Variant& variant, const GemmDesc& desc) {
  const std::vector<GemmConfig> candidates =
      cuda::gemm_candidates(cuda::describe(desc), context().hardware(),
                            {{.allow_tf32 = variant.allow_tf32}, variant.ceiling});
  std::vector<GemmConfig> whole;
  std::vector<GemmConfig> split;
  for (GemmConfig config : candidates) {
    if (config.copied.any()) continue;
    config.blocks = std::min<int64_t>(config.blocks, 2 * config.tiling.cluster_size());
    if (variant.loops_epilogue) {
      config.tiling.unroll_epilogue = false;
      config.tiling.chunk_columns = 32;
    }
    (config.splits == 1 ? whole : split).push_back(config);
  }
  std::vector<GemmConfig> configs;
  for (size_t i = 0; i < whole.size(); i += variant.stride) configs.push_back(whole[i]);
  if (!split.empty()) configs.insert(configs.end(), {split.front(), split.back()});
  in_parallel(configs.size(), [&](size_t i) { launcher_for(desc, configs[i]); });
  return configs;
}

class GpuGemmKernels : public NeedsGpu, public testing::WithParamInterface<Variant> {};

TEST_P(GpuGemmKernels, EveryTilingMatchesFloat64) {
  GemmInstance instance(GetParam().gemm, kGpu);
  for (const GemmConfig& config : configs_of(GetParam(), instance.desc())) {
    instance.poison_outputs();
    launch(instance.desc(), config);
    EXPECT_TRUE(instance.outputs_are_right()) << config;
  }
}

using GpuLiveSizes = NeedsGpu;

TEST_F(GpuLiveSizes, AreHeededByEveryTiling) {
  const GemmCase gemm = {DType::BFloat16, Crr, Bare, 520, 392, 577};
  GemmInstance instance(gemm, kGpu);
  const Tensor sizes = asarray({0, 256}, {.dtype = DType::Int32, .device = kGpu});
  const auto size_at = [&](int index) {
    return View{sizes.storage().get(), 4 * index, DType::Int32};
  };
  const auto tensor_of = [](const View& view) {
    return Tensor(view.storage->shared_from_this(), view.dtype, view.shape, view.strides,
                  view.byte_offset);
  };
  for (const bool limits_k : {false, true}) {
    GemmDesc desc = instance.desc();
    (limits_k ? desc.live_k : desc.live_m) = size_at(1);
    const int64_t m = limits_k ? gemm.m : 256, k = limits_k ? 256 : gemm.k;
    const Array expected =
        reference::matmul(host(slice(slice(tensor_of(desc.a), 0, 0, m), 1, 0, k)),
                          host(slice(tensor_of(desc.b), 0, 0, k)));
    for (const GemmConfig& config : configs_of({ArchSku::Sm90a, gemm, true, 3}, desc)) {
      instance.poison_outputs();
      launch(desc, config);
      EXPECT_TRUE(matches(slice(instance.outputs()[0], 0, 0, m), expected)) << config;
      if (limits_k) continue;
      GemmDesc skipped = desc;
      skipped.live_m = size_at(0);
      instance.poison_outputs();
      launch(skipped, config);
      EXPECT_TRUE(std::isnan(host(instance.outputs()[0]).values[0])) << config;
    }
  }
}

// Just past and just short of a multiple of every tile, for one stage and for several laps of the
// ring. Sizes that are no multiple of 16 bytes take the narrow copies.
std::vector<Variant> variants() {
  constexpr ArchSku k80 = ArchSku::Sm80;
  constexpr ArchSku k89 = ArchSku::Sm89;
  constexpr ArchSku k90 = ArchSku::Sm90a;
  using enum DType;
  return {
      {k90, {BFloat16, Rcr, Layer, 513, 520, 584}},
      {k90, {BFloat16, Rrr, Gradient, 511, 376, 520}},
      {k90, {BFloat16, Rcr, Statistics, 513, 520, 584}, true, 2},
      {k90, {Float16, Rcr, Statistics, 130, 259, 72}, true, 5},
      {k90, {BFloat16, Crr, Bare, 520, 392, 577}},
      {k90, {Float16, Ccr, Gate, 264, 504, 56}, true, 2},
      {k90, {Float16, Rcr, Mixed, 257, 272, 72, {2, 3}}, true, 4},
      {k90, {BFloat16, Rcr, Layer, 130, 259, 520, {3}}, true, 4},
      {k90, {BFloat16, Rcr, Inference, 273, 333, 136}, true, 3},
      {k90, {BFloat16, Rcr, Layer, 9, 264, 2056}, true, 2},
      {k90, {Float16, Rcr, Statistics, 2, 259, 1032}, true, 2},
      {k80, {BFloat16, Rcr, Layer, 1, 139, 1213}, true, 2},
      {k80, {BFloat16, Rcr, Mixed, 5, 48, 520, {3}}, true, 2},
      {k90, {BFloat16, Rrr, Inference, 585, 392, 328}},
      {k90, {Float16, Rcr, Inference, 200, 136, 8, {5}}, true, 2, true},
      {k90, {Int8, Rcr, Inference, 260, 392, 144}, true, 3},
      {k90, {Float32, Rcr, Gradient, 257, 260, 292}, true, 4},
      {k90, {Float8E4M3FN, Rcr, Layer, 513, 264, 1040}, true, 2},
      {k90, {Float8E5M2, Rcr, Bare, 129, 264, 144}, true, 10},
      {k90, {Int8, Rcr, Bare, 129, 264, 1040}, true, 10},
      {k90, {UInt8, Rcr, Bare, 129, 264, 144}, true, 10},
      {k80, {BFloat16, Rcr, Layer, 129, 264, 584}},
      {k80, {BFloat16, Rcr, Statistics, 129, 267, 584}},
      {k80, {BFloat16, Rrr, Gradient, 255, 248, 520}},
      {k80, {Float16, Crr, Gate, 136, 264, 63}},
      {k80, {Float16, Ccr, Mixed, 136, 144, 72, {2, 3, 2}}, true, 2},
      {k80, {Float16, Rrr, Gradient, 129, 131, 515}},
      {k80, {BFloat16, Ccr, Bare, 130, 127, 132}, true, 2},
      {k80, {Float32, Rcr, Layer, 129, 132, 292}, true, 2},
      {k80, {Float32, Crr, Bare, 132, 131, 33}, true, 2},
      {k80, {Float64, Rcr, Layer, 129, 132, 146}},
      {k80, {Float64, Crr, Gradient, 130, 65, 131}, true, 2},
      {k80, {Int8, Rcr, Bare, 129, 264, 1040}, true, 2},
      {k80, {UInt8, Crr, Layer, 144, 131, 129}, true, 2},
      {k89, {Float8E4M3FN, Rcr, Layer, 129, 136, 1040}, true, 2},
      {k89, {Float8E5M2, Rrr, Bare, 129, 144, 132}, true, 2},
      {k80, {Float32, Rcr, Layer, 129, 132, 148}, false},
      {k80, {Float32, Crr, Gradient, 132, 127, 129}, false},
      {k80, {Float32, Rrr, Mixed, 127, 144, 15, {2}}, false, 2},
      {k80, {Float32, Rrr, Layer, 33, 36, 0}, false, 3},
      {k80, {Float8E4M3FN, Rrr, Layer, 129, 144, 131}, true, 2},
      {k80, {Int32, Ccr, Bare, 132, 129, 131}, true, 2},
      {k80, {Int64, Rrr, Bare, 129, 130, 131}, true, 2},
  };
}

INSTANTIATE_TEST_SUITE_P(Gpu, GpuGemmKernels, testing::ValuesIn(variants()));

class GpuGemmRepeats : public GpuGemmKernels {};

TEST_P(GpuGemmRepeats, HundredRunsGiveTheSameBits) {
  GemmInstance instance(GetParam().gemm, kGpu);
  for (const GemmConfig& config : configs_of(GetParam(), instance.desc())) {
    launch(instance.desc(), config);
    std::vector<Tensor> firsts;
    std::vector<Tensor> changes;
    for (const Tensor& output : instance.outputs()) {
      firsts.push_back(clone(output));
      changes.push_back(output != firsts.back());
    }
    for (int run = 1; run < 100; ++run) {
      launch(instance.desc(), config);
      for (size_t i = 0; i < firsts.size(); ++i) {
        changes[i] = maximum(changes[i], instance.outputs()[i] != firsts[i]);
      }
    }
    for (const Tensor& changed : changes) EXPECT_EQ(sum(changed).item(), 0) << config;
  }
}

INSTANTIATE_TEST_SUITE_P(
    Gpu, GpuGemmRepeats,
    testing::Values(
        Variant{ArchSku::Sm90a, {DType::BFloat16, Rrr, Gradient, 511, 376, 520, {}, false}},
        Variant{ArchSku::Sm90a, {DType::BFloat16, Rrr, Inference, 585, 392, 328, {}, false}},
        Variant{ArchSku::Sm80, {DType::BFloat16, Rrr, Gradient, 255, 248, 520, {}, false}},
        Variant{ArchSku::Sm80, {DType::Float32, Crr, Gradient, 132, 127, 129, {}, false}, false}));

class GpuGemmCopies : public GpuGemmKernels {};

// Memory full of NaNs, which spoil a GEMM that reads what a copy has not written.
Buffer allocate_dirty(Device device, int64_t bytes) {
  Buffer buffer = backend_for(device).allocate(bytes);
  Storage borrowed(device, Buffer(buffer.get(), [](void*) {}), bytes);
  const std::vector<uint8_t> ones(bytes, 0xff);
  backend_for(device).upload(ones.data(), borrowed, 0, bytes);
  return buffer;
}

TEST_P(GpuGemmCopies, AnOperandWithAnyStridesMatchesFloat64) {
  for (const Layout layout : kLayouts) {
    GemmCase gemm = GetParam().gemm;
    gemm.strides = layout;
    GemmInstance instance(gemm, kGpu);
    std::vector<GemmConfig> configs =
        cuda::gemm_candidates(cuda::describe(instance.desc()), context().hardware(),
                              {{.allow_tf32 = true}, GetParam().ceiling});
    std::erase_if(configs, [](const GemmConfig& config) { return !config.copied.any(); });
    ASSERT_FALSE(configs.empty()) << name(layout);
    // The last is a split of K, where there is one.
    for (const GemmConfig& config : {configs.front(), configs.back()}) {
      instance.poison_outputs();
      const ScopedContext dirty({.allocate = allocate_dirty});
      launch(instance.desc(), config);
      EXPECT_TRUE(instance.outputs_are_right()) << name(layout) << ": " << config;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Gpu, GpuGemmCopies,
    testing::Values(Variant{ArchSku::Sm90a, {DType::BFloat16, Rcr, Layer, 131, 137, 523}},
                    Variant{ArchSku::Sm90a, {DType::Float16, Crr, Bare, 67, 35, 9, {2, 3}}},
                    Variant{ArchSku::Sm90a, {DType::Int8, Rcr, Bare, 1, 70, 131}},
                    Variant{ArchSku::Sm80, {DType::BFloat16, Rrr, Gradient, 131, 69, 523}},
                    Variant{ArchSku::Sm80, {DType::Float32, Ccr, Bare, 35, 67, 33, {2, 3, 2}}},
                    Variant{ArchSku::Sm80, {DType::Float64, Rcr, Bare, 33, 35, 67}}));

using GpuGemm = NeedsGpu;

// Long enough in K to be split, and with a sum, so that each call takes scratch memory twice.
const GemmCase kScratchCase{DType::BFloat16, Rrr, Gradient, 72, 88, 8200};

TEST_F(GpuGemm, ThreadsWithStreamsOfTheirOwnDoNotDisturbEachOther) {
  in_parallel(8, [](size_t index) {
    GemmCase gemm = kScratchCase;
    gemm.m += static_cast<int64_t>(index);
    const cuda::Context::Scope scope(context());
    cuda::Stream stream = nullptr;
    cuda::check(cuda::driver().cuStreamCreate(&stream, cuda::kStreamNonBlocking), "test");
    {
      const ScopedContext on_stream({.stream = stream});
      GemmInstance instance(gemm, kGpu);
      for (int run = 0; run < 50; ++run) backend_for(kGpu).gemm(instance.desc());
      EXPECT_TRUE(instance.outputs_are_right());
    }
    cuda::check(cuda::driver().cuStreamDestroy(stream), "test");
  });
}

TEST_F(GpuGemm, ASplitGemmWithASumReplaysFromAGraph) {
  GemmInstance instance(kScratchCase, kGpu);
  Backend& backend = backend_for(kGpu);
  ASSERT_THAT(backend.prepare_gemm(instance.desc(), false)->choice().reason,
              testing::HasSubstr("split-K"));
  const Graph graph = capture([&] { backend.gemm(instance.desc()); });
  instance.poison_outputs();
  graph.replay();
  EXPECT_TRUE(instance.outputs_are_right());
}

TEST_F(GpuGemm, AGemmFromCopiesReplaysFromAGraph) {
  GemmInstance instance({DType::BFloat16, Rcr, Layer, 131, 137, 523}, kGpu);
  const GemmConfig config =
      cuda::gemm_candidates(cuda::describe(instance.desc()), context().hardware(), {}).back();
  ASSERT_EQ(config.copied, (cuda::CopiedOperands{true, true}));
  const Graph graph = capture([&] { launch(instance.desc(), config); });
  instance.poison_outputs();
  graph.replay();
  EXPECT_TRUE(instance.outputs_are_right());
}

TEST_F(GpuGemm, HopperReadsAPackedWeightOfOddWidthInPlace) {
  GemmPlan plan(
      {.m = 2048, .n = 2047, .k = 1024, .dtype = DType::BFloat16, .layout = Rrr, .device = kGpu});
  if (plan.sku().arch != ArchSku::Sm90a) GTEST_SKIP() << "other kernels need even lengths too";
  EXPECT_THAT(plan.sku().reason, testing::HasSubstr("aligned copy of b"));
  const TensorOptions options = {.dtype = DType::BFloat16, .device = kGpu};
  const Tensor a = randn({2048, 1024}, options), b = randn({1024, 2047}, options);
  plan.pack_weight(b);
  EXPECT_EQ(plan.sku().arch, ArchSku::Sm90a);
  EXPECT_THAT(plan.sku().reason, testing::Not(testing::HasSubstr("aligned copy")));
  EXPECT_TRUE(matches(slice(plan.run(a), 0, 2040, 2048),
                      reference::matmul(host(slice(a, 0, 2040, 2048)), host(b))));
}

TEST_F(GpuGemm, EveryDTypeHasAPeak) {
  for (const DType dtype : kAllDTypes) {
    if (dtype == DType::Bool) continue;
    const double flops = backend_for(kGpu).measure_peak_flops(dtype);
    EXPECT_TRUE(std::isfinite(flops) && flops > 0) << dtype << ": " << flops;
  }
}

}  // namespace
}  // namespace tenfuse::test
