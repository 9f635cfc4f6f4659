// The implicit GEMM in every tiling, and the direct kernels in their shapes. Operands are -1, 0 and
// 1, so that every sum is exact; the answers are the CPU's in float64.

#include <gmock/gmock.h>

#include <set>

#include "cuda/conv/direct.hpp"
#include "cuda/gemm/launch.hpp"
#include "cuda/gemm/select.hpp"
#include "cuda/gemm_cases.hpp"
#include "cuda/support.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

struct ConvCase {
  DType dtype;
  /// [N, H, W].
  Shape images;
  /// [groups, outputs, row taps, column taps, channels].
  Shape filters;
  ConvAxis rows, columns;
  ArchSku ceiling = ArchSku::Sm90a;
  /// Only every so many tilings are run.
  size_t stride = 1;
};

std::ostream& operator<<(std::ostream& stream, const ConvCase& conv) {
  return stream << cuda::target_name(conv.ceiling) << ' ' << conv.dtype << ' ' << conv.images
                << " by " << conv.filters;
}

View view_as(const Tensor& x, const Shape& shape, const Strides& strides) {
  return {x.storage().get(), x.byte_offset(), x.dtype(), shape, strides};
}
View whole_view(const Tensor& x) { return view_as(x, x.shape(), x.strides()); }

/// A case's tensors, channels last, with the answers in all three directions.
struct ConvInstance {
  ConvInstance(const ConvCase& conv, Device device)
      : conv(conv), plain(GemmInstance({conv.dtype}, {}).desc().program) {
    const Shape& taps = conv.filters;
    Inputs inputs;
    const auto draw = [&](const Shape& shape) {
      return floor(inputs.uniform(shape, -1, 2)).astype(DType::Float64);
    };
    const auto placed = [&](const Tensor& values) {
      return contiguous(permute_dims(values.detach(), {0, 2, 3, 1})).astype(conv.dtype).to(device);
    };
    const std::vector<Tensor> leaves = {
        draw({conv.images[0], taps[0] * taps[4], conv.images[1], conv.images[2]})
            .set_requires_grad(),
        draw({taps[0] * taps[1], taps[4], taps[2], taps[3]}).set_requires_grad()};
    options = {.stride = {conv.rows.stride, conv.columns.stride},
               .padding = {conv.rows.before, conv.columns.before},
               .dilation = {conv.rows.dilation, conv.columns.dilation},
               .groups = taps[0]};
    const Tensor sums = conv2d(leaves[0], leaves[1], {}, options), seed = draw(sums.shape());
    const std::vector<Tensor> grads = grad(sums, leaves, seed);
    x = placed(leaves[0]), weight = placed(leaves[1]), d_y = placed(seed);
    y = placed(sums), d_x = placed(grads[0]), d_weight = placed(grads[1]);
  }

  /// Into `result`, which is as `y`, or with `is_wgrad` as `weight`. It lasts until the next call.
  ImplicitGemmDesc implicit(bool is_wgrad, const Tensor& result) {
    const Shape& taps = conv.filters;
    const int64_t groups = taps[0], members = taps[1], terms = taps.range(2, 5).numel();
    const int64_t windows = y.shape().range(0, 3).numel();
    const View patches = view_as(x, {groups, windows, terms}, {windows * terms, terms, 1});
    const Strides sums = {members, groups * members, 1}, weights = {members * terms, terms, 1};
    output = is_wgrad ? view_as(result, {groups, members, terms}, weights)
                      : view_as(result, {groups, windows, members}, sums);
    accumulator = {nullptr, 0, compute_type(conv.dtype), output.shape, {0, 0, 0}};
    return {
        {.program = plain,
         .a = is_wgrad ? view_as(d_y, {groups, members, windows}, {members, 1, sums[1]}) : patches,
         .b =
             is_wgrad ? patches : view_as(weight, {groups, terms, members}, {weights[0], 1, terms}),
         .inputs = {&accumulator, 1},
         .outputs = {&output, 1}},
        is_wgrad,
        {groups, y.shape()[0], y.shape()[1], y.shape()[2], taps[2], taps[3], taps[4]},
        whole_view(x),
        conv.rows,
        conv.columns};
  }

  ConvCase conv;
  Program plain;
  ConvolutionOptions options;
  Tensor x, weight, y, d_y, d_x, d_weight;
  View accumulator, output;
};

cuda::Windows windows_of(const ImplicitGemmDesc& desc) {
  return cuda::make_windows(desc.images, desc.patches, desc.rows, desc.columns);
}

cuda::GemmRules rules_of(const ConvCase& conv) {
  return {{.allow_tf32 = conv.ceiling == ArchSku::Sm90a}, conv.ceiling};
}

// Tiles cross rows and images, and end within an image. K ends within a stage.
std::vector<ConvCase> implicit_cases() {
  using enum DType;
  constexpr ArchSku k80 = ArchSku::Sm80, k90 = ArchSku::Sm90a;
  return {
      {BFloat16, {3, 13, 15}, {1, 264, 3, 3, 64}, {1, 1, 1}, {1, 1, 1}},
      {Float16, {5, 17, 22}, {2, 72, 2, 3, 128}, {2, 3, 4}, {3, 2, 0}, k90, 4},
      {BFloat16, {2, 1, 300}, {1, 64, 1, 5, 64}, {}, {1, 1, 2}, k90, 9},
      {Float32, {2, 14, 14}, {1, 40, 1, 1, 96}, {2, 1, 0}, {2, 1, 0}, k90, 9},
      {BFloat16, {3, 7, 9}, {1, 40, 3, 3, 24}, {1, 1, 1}, {1, 1, 1}, k80},
      {Float16, {2, 15, 12}, {2, 9, 5, 2, 4}, {2, 1, 3}, {1, 4, 2}, k80, 2},
      {BFloat16, {2, 9, 8}, {1, 16, 3, 3, 3}, {1, 1, 1}, {2, 1, 1}, k80, 3},
      {Float32, {3, 7, 9}, {2, 20, 3, 2, 12}, {1, 2, 2}, {2, 1, 1}, k80},
      {Float64, {2, 6, 9}, {1, 10, 2, 3, 5}, {1, 1, 0}, {1, 1, 2}, k80, 2},
  };
}

// Whole and ragged strips, each way that a lane lies in the groups, and more than one block of
// lanes.
std::vector<ConvCase> direct_cases() {
  using enum DType;
  return {
      {BFloat16, {2, 9, 14}, {264, 1, 3, 3, 1}, {1, 1, 1}, {1, 1, 1}},
      {BFloat16, {2, 8, 19}, {24, 1, 7, 7, 1}, {1, 1, 3}, {1, 1, 3}},
      {Float16, {3, 9, 21}, {4, 8, 3, 3, 8}, {2, 1, 1}, {2, 1, 1}},
      {BFloat16, {2, 1, 50}, {7, 1, 1, 4, 1}, {}, {1, 1, 3}},
      {Float32, {2, 11, 12}, {6, 2, 2, 3, 3}, {1, 2, 0}, {3, 2, 4}},
      {Float64, {2, 6, 11}, {3, 6, 3, 5, 2}, {1, 1, 1}, {2, 1, 2}},
  };
}

class GpuImplicitGemm : public NeedsGpu, public testing::WithParamInterface<ConvCase> {};

TEST_P(GpuImplicitGemm, EveryTilingMatchesFloat64) {
  static auto& context = *new cuda::Context(0);
  ConvInstance instance(GetParam(), kGpu);
  for (const bool is_wgrad : {false, true}) {
    const Tensor& expected = is_wgrad ? instance.d_weight : instance.y;
    const Tensor result = clone(expected);
    const ImplicitGemmDesc desc = instance.implicit(is_wgrad, result);
    const cuda::GemmProblem problem = cuda::describe(desc, windows_of(desc));
    std::vector<cuda::GemmConfig> configs;
    size_t whole = 0;
    const auto candidates =
        cuda::gemm_candidates(problem, context.hardware(), rules_of(GetParam()));
    for (const cuda::GemmConfig& config : candidates) {
      if (config.splits == 1 ? whole++ % GetParam().stride != 0 : config != candidates.back())
        continue;
      // So few blocks that each has several tiles.
      configs.emplace_back(config).blocks =
          std::min<int64_t>(config.blocks, 2 * config.tiling.cluster_size());
    }
    const auto launcher = [&](size_t i) {
      const cuda::Context::Scope scope(context);
      return cuda::GemmLauncher(context, instance.plain, problem, configs[i]);
    };
    in_parallel(configs.size(), launcher);
    for (size_t i = 0; i < configs.size(); ++i) {
      assign(result, kNaN);
      const cuda::Context::Scope scope(context);
      launcher(i).launch(cuda::in_patches(desc), windows_of(desc));
      EXPECT_TRUE(equals(result, host(expected))) << (is_wgrad ? "wgrad, " : "") << configs[i];
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Gpu, GpuImplicitGemm, testing::ValuesIn(implicit_cases()));

class GpuDirectConv : public NeedsGpu, public testing::WithParamInterface<ConvCase> {};

TEST_P(GpuDirectConv, MatchesFloat64InAllThreeDirections) {
  const ConvInstance instance(GetParam(), kGpu);
  ASSERT_TRUE(cuda::suits_direct_conv(GetParam().filters));
  const auto first = [](const Tensor& x) { return permute_dims(x, {0, 3, 1, 2}).detach(); };
  const std::vector<Tensor> leaves = {first(instance.x).set_requires_grad(),
                                      first(instance.weight).set_requires_grad()};
  const Tensor y = conv2d(leaves[0], leaves[1], {}, instance.options);
  const std::vector<Tensor> grads = grad(y, leaves, first(instance.d_y));
  EXPECT_TRUE(equals(y.detach(), host(first(instance.y))));
  EXPECT_TRUE(equals(grads[0], host(first(instance.d_x))));
  EXPECT_TRUE(equals(grads[1], host(first(instance.d_weight))));
}

INSTANTIATE_TEST_SUITE_P(Gpu, GpuDirectConv, testing::ValuesIn(direct_cases()));

using ConvCompile = NeedsNvrtc;

TEST_F(ConvCompile, TheKernelsKeepToTheirRegisters) {
  const bool is_full = platform::environment_variable("TENFUSE_TEST_FULL").has_value();
  std::set<std::pair<std::string, const cuda::Hardware*>> sources;
  const std::vector<ConvCase> implicit = implicit_cases(), direct = direct_cases();
  for (const ConvCase& conv : is_full ? implicit : std::vector{implicit[0], implicit[4]}) {
    ConvInstance instance(conv, {});
    const cuda::Hardware& gpu = conv.ceiling == ArchSku::Sm90a ? kH100 : kA100;
    for (const bool is_wgrad : {false, true}) {
      const ImplicitGemmDesc desc =
          instance.implicit(is_wgrad, is_wgrad ? instance.weight : instance.y);
      const cuda::GemmProblem problem = cuda::describe(desc, windows_of(desc));
      for (const cuda::GemmConfig& config : cuda::gemm_candidates(problem, gpu, rules_of(conv))) {
        if (config.splits > 1 || config.tiling.cluster_size() == 2) continue;
        sources.emplace(cuda::gemm_source(instance.plain, problem, config).text(), &gpu);
        if (!is_full) break;
      }
    }
  }
  for (const ConvCase& conv : std::span(direct).first(is_full ? direct.size() : 2)) {
    const ConvInstance instance(conv, {});
    const View x = whole_view(instance.x), y = whole_view(instance.y);
    const View filters = view_as(instance.weight, conv.filters, contiguous_strides(conv.filters));
    const View sums{nullptr, 0, compute_type(conv.dtype), y.shape, {0, 0, 0, 0}};
    sources.emplace(
        cuda::direct_conv_source(
            {instance.plain, x, filters, conv.rows, conv.columns, {&sums, 1}, {}, {&y, 1}}),
        &kH100);
    sources.emplace(cuda::direct_conv_wgrad_source({x, y, conv.rows, conv.columns, filters}),
                    &kH100);
  }
  const std::vector list(sources.begin(), sources.end());
  in_parallel(list.size(),
              [&](size_t i) { expect_compiles_cleanly(list[i].first, *list[i].second); });
}

}  // namespace
}  // namespace tenfuse::test
