#include "cuda/softmax.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/codegen.hpp"
#include "cuda/reduce.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse::cuda {
namespace {

using arguments::Exchange;
using arguments::Lines;
using arguments::SoftmaxArguments;

// Two inputs' packs take 32 registers, half of what a thread of the largest block can have.
constexpr int kSlots = 4;

// Up to here a line that cannot be packed goes to threads of `kSlots` elements.
constexpr int64_t kLongestShortLine = 64;
constexpr int64_t kSmallestBlock = 128;
// Small blocks leave the fewest slots of a cluster empty.
constexpr int64_t kSmallestClusterBlock = 256;
// A multiprocessor holds two of these, so that one loads while the other waits for its sums.
constexpr int64_t kUsualBlock = 512;
constexpr int64_t kLargestBlock = 1024;
constexpr int64_t kWarp = 32;

bool is_ragged(const LineShape& shape, const Lines& result, int64_t bytes) {
  return common_alignment(result.data, {shape.extent * bytes}) < kPackBytes;
}

// Packs need each line to be dense, and equally far from alignment in every view.
bool can_pack(const LineShape& shape, const SoftmaxArguments& views, int64_t bytes) {
  const Lines& result = views.result;
  const auto matches = [&](const Lines& input) {
    const auto distance =
        reinterpret_cast<intptr_t>(input.data) - reinterpret_cast<intptr_t>(result.data);
    return input.stride == bytes &&
           common_alignment(nullptr, {distance, input.outer_stride - result.outer_stride}) ==
               kPackBytes;
  };
  // A ragged line's team needs a member for each of the elements outside its packs.
  const int64_t width = kPackBytes / bytes;
  const int64_t fewest = is_ragged(shape, result, bytes) ? 2 * width * width * kSlots : width;
  return shape.inner == 1 && shape.extent >= fewest && std::ranges::all_of(views.inputs, matches);
}

// Threads of one warp that work on neighbouring lines.
int64_t spacing_of(const LineShape& shape) {
  return std::min(power_of_two_above(shape.inner), kWarp);
}

// Sets `width` and `slots`.
void choose_loads(SoftmaxKernel& kernel, const LineShape& shape, const SoftmaxArguments& views) {
  const int64_t bytes = itemsize(kernel.dtype);
  kernel.slots = kSlots;
  if (can_pack(shape, views, bytes)) {
    kernel.width = static_cast<int>(kPackBytes / bytes);
  } else if (shape.extent > (shape.inner == 1 ? kLongestShortLine : 2 * kSlots)) {
    kernel.slots *= static_cast<int>(kPackBytes / itemsize(compute_type(kernel.dtype)));
  }
  // With one input there is room for twice the slots, which memory needs in flight, unless
  // float64's exponential or the widening of single halves takes it. Half a warp must be left to
  // make whole requests.
  const bool has_room = !kernel.backward && (bytes == 4 || (bytes == 2 && kernel.width > 1));
  const int64_t halved_team = shape.extent / kernel.width / kernel.slots / 2;
  if (has_room && halved_team * spacing_of(shape) >= kWarp / 2) kernel.slots *= 2;
}

// How many of the `needed` threads, which neighbouring lines share, go into one block.
int64_t choose_span(int64_t needed, int64_t most_parts) {
  if (needed <= kUsualBlock) return power_of_two_above(needed);
  const int64_t span = power_of_two_above(ceil_div(needed, most_parts));
  return span > kLargestBlock ? kUsualBlock : std::max(span, kSmallestClusterBlock);
}

struct SoftmaxPlan {
  arguments::Teams teams;
  int64_t threads;
  bool fits_cluster;
};

SoftmaxPlan plan_teams(const Hardware& hardware, const SoftmaxKernel& kernel,
                       const LineShape& shape) {
  const int64_t most_parts = hardware.compute_capability >= 90 ? arguments::kMaxCluster : 1;
  const int64_t spacing = spacing_of(shape);
  const int64_t packs = shape.extent / kernel.width;
  const int64_t needed = ceil_div(packs, kernel.slots) * spacing;

  const int64_t span = choose_span(needed, most_parts);
  const int64_t parts = ceil_div(needed, span);
  // Whole warps' worth of packs keep a part's loads on the cache lines that the first part's are.
  const int64_t part_extent = round_up(ceil_div(packs, parts), std::min(span, kWarp) / spacing);
  arguments::Teams teams =
      make_teams({shape.outer, packs, shape.inner}, span / spacing, spacing, part_extent);
  teams.extent = shape.extent;
  return {teams, std::max(span, kSmallestBlock), teams.parts <= most_parts};
}

// For lines too long to stay in registers: measures the parts, sums them up, and reads them again.
void launch_in_passes(Context& context, Function function, const Launch& launch,
                      const SoftmaxKernel& kernel, const LineShape& shape,
                      SoftmaxArguments& views) {
  const DType type = compute_type(kernel.dtype);
  const int64_t bytes = itemsize(type) * (kernel.backward ? 1 : 2);
  const LineShape parts{shape.outer, views.teams.parts, shape.inner};
  const auto of_parts = allocate_storage(context.device(), parts.lines() * parts.extent * bytes);
  const auto of_lines = allocate_storage(context.device(), parts.lines() * bytes);

  views.exchange = Exchange::Measure;
  views.summaries = dense_lines(of_parts->handle(), parts, bytes);
  context.launch(function, launch, views);

  const Reducer reducer = kernel.backward ? Reducer::Sum : Reducer::Exponentials;
  reduce_lines(context, {reducer, type, !kernel.backward, type}, parts, views.summaries,
               of_lines->handle());

  views.exchange = Exchange::Apply;
  views.summaries = dense_lines(of_lines->handle(), {shape.outer, 1, shape.inner}, bytes);
  context.launch(function, launch, views);
}

// Forward reads `first` alone.
void launch_pass(Context& context, SoftmaxKernel kernel, const View& first, const View& second,
                 const View& result) {
  const LineShape shape = line_shape(result);
  SoftmaxArguments views{};
  views.inputs[0] = lines_of(first);
  views.inputs[1] = lines_of(second);
  views.result = lines_of(result);
  choose_loads(kernel, shape, views);
  const KernelKey key{"softmax",
                      {static_cast<int64_t>(kernel.dtype), kernel.backward, kernel.log,
                       kernel.width, kernel.slots}};
  const Function function = context.kernel(key, [&] { return kernel.source(); });

  const SoftmaxPlan plan = plan_teams(context.hardware(), kernel, shape);
  views.teams = plan.teams;
  Launch launch = launch_of(plan.teams, plan.threads);
  if (!plan.fits_cluster) return launch_in_passes(context, function, launch, kernel, shape, views);
  launch.cluster = plan.teams.parts;
  views.exchange = launch.cluster > 1 ? Exchange::Cluster : Exchange::None;
  context.launch(function, launch, views);
}

}  // namespace

std::string SoftmaxKernel::source() const {
  return concat("#include \"numeric.cuh\"\nusing T = ", type_name(dtype),
                ";\nconstexpr bool kBackward = ", backward, ", kLog = ", log,
                ";\nconstexpr int kWidth = ", width, ", kSlots = ", slots,
                ";\n#include \"softmax.cuh\"\n");
}

void launch_softmax(Context& context, const SoftmaxDesc& desc) {
  launch_pass(context, {.dtype = desc.input.dtype, .log = desc.log}, desc.input, desc.input,
              desc.output);
}

void launch_softmax_backward(Context& context, const SoftmaxBackwardDesc& desc) {
  launch_pass(context, {.dtype = desc.grad.dtype, .backward = true, .log = desc.log}, desc.grad,
              desc.output, desc.result);
}

}  // namespace tenfuse::cuda
