#include "cuda/rows/rows.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/rows/reduce.hpp"
#include "cuda/runtime/codegen.hpp"
#include "tenfuse/backend.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cuda {
namespace {

using arguments::Exchange;
using arguments::Lines;
using arguments::RowArguments;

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
constexpr int64_t kFewLines = 128;

bool is_norm(RowOp op) { return op == RowOp::LayerNorm || op == RowOp::RmsNorm; }

bool is_ragged(const LineShape& shape, const Lines& result, int64_t bytes) {
  return common_alignment(result.data, {shape.extent * bytes}) < kPackBytes;
}

// Packs need each line to be dense, and equally far from alignment in every view.
bool can_pack(const LineShape& shape, const RowArguments& views, int64_t bytes) {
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

// A ragged line's packs would not line up with those of the weights.
bool can_pack_weights(const LineShape& shape, const RowArguments& views, int64_t bytes) {
  const auto is_packed = [&](const Lines& view) {
    return view.data == nullptr ||
           (view.stride == bytes && common_alignment(view.data, {}) == kPackBytes);
  };
  return !is_ragged(shape, views.result, bytes) && is_packed(views.weight) && is_packed(views.bias);
}

// Threads of one warp that work on neighbouring lines.
int64_t spacing_of(const LineShape& shape) {
  return std::min(power_of_two_above(shape.inner), kWarp);
}

// Sets `width` and `slots`.
void choose_loads(RowKernel& kernel, const LineShape& shape, const RowArguments& views) {
  const int64_t bytes = itemsize(kernel.dtype);
  kernel.slots = kSlots;
  // The packs of a ragged line depend on where it lies.
  const bool is_ordered = !kernel.backward && get_batch_invariant();
  if (!(is_ordered && is_ragged(shape, views.result, bytes)) && can_pack(shape, views, bytes) &&
      (!is_norm(kernel.op) || can_pack_weights(shape, views, bytes))) {
    kernel.width = static_cast<int>(kPackBytes / bytes);
    // A thread reads its weights a pack after another, which few lines do not hide.
    if (is_norm(kernel.op) && !kernel.backward && shape.extent <= kUsualBlock * kernel.width &&
        (is_ordered || shape.lines() <= kFewLines)) {
      kernel.slots = 1;
      return;
    }
  } else if (shape.extent > (shape.inner == 1 ? kLongestShortLine : 2 * kSlots)) {
    kernel.slots *= static_cast<int>(kPackBytes / itemsize(compute_type(kernel.dtype)));
  }
  // The statistics, the sums and a weight, all in float64, take the room of half the slots.
  if (is_norm(kernel.op) && kernel.backward && bytes == 8) kernel.slots /= 2;
  // With one input there is room for twice the slots, which memory needs in flight, unless
  // float64's arithmetic takes it, or the widening or weighting of single elements. Half a warp
  // must be left to make whole requests.
  const bool has_room =
      !kernel.backward && (kernel.width > 1 ? bytes <= 4 : bytes == 4 && !is_norm(kernel.op));
  const int64_t halved_team = shape.extent / kernel.width / kernel.slots / 2;
  if (has_room && halved_team * spacing_of(shape) >= kWarp / 2) kernel.slots *= 2;
}

// How many of the `needed` threads, which neighbouring lines share, go into one block.
int64_t choose_span(int64_t needed, int64_t most_splits) {
  if (needed <= kUsualBlock) return power_of_two_above(needed);
  const int64_t span = power_of_two_above(ceil_div(needed, most_splits));
  return span > kLargestBlock ? kUsualBlock : std::max(span, kSmallestClusterBlock);
}

struct RowPlan {
  arguments::Teams teams;
  int64_t threads;
  bool fits_cluster;
};

RowPlan plan_teams(const Hardware& hardware, const RowKernel& kernel, const LineShape& shape) {
  const int64_t most_splits = hardware.compute_capability >= 90 ? arguments::kMaxCluster : 1;
  const int64_t spacing = spacing_of(shape);
  const int64_t packs = shape.extent / kernel.width;
  const int64_t needed = ceil_div(packs, kernel.slots) * spacing;

  const int64_t span = choose_span(needed, most_splits);
  const int64_t splits = ceil_div(needed, span);
  // Whole warps' worth of packs keep a split's loads on the cache lines that the first split's are.
  const int64_t split_extent = round_up(ceil_div(packs, splits), std::min(span, kWarp) / spacing);
  arguments::Teams teams =
      make_teams({shape.outer, packs, shape.inner}, span / spacing, spacing, split_extent);
  teams.extent = shape.extent;
  return {teams, std::max(span, kSmallestBlock), teams.splits <= most_splits};
}

// What reduces the summaries of a line's splits.
Reduction reduction_of_splits(const RowKernel& kernel) {
  const DType type = compute_type(kernel.dtype);
  if (kernel.backward || kernel.op == RowOp::RmsNorm) return {Reducer::Sum, type, false, type};
  return {is_norm(kernel.op) ? Reducer::Moments : Reducer::Exponentials, type, true, type};
}

// For lines too long to stay in registers: measures the splits, sums them up, and reads them again.
void launch_in_passes(Context& context, const Function& function, const Launch& launch,
                      const RowKernel& kernel, const LineShape& shape, RowArguments& views) {
  const Reduction reduction = reduction_of_splits(kernel);
  // A summary of two sums is reduced as two neighbouring lines.
  const int64_t sums = kernel.backward && is_norm(kernel.op) ? 2 : 1;
  const int64_t bytes = sums * element_bytes(reduction);
  const LineShape splits{shape.outer, views.teams.splits, shape.inner};
  const auto of_splits = allocate_storage(context.device(), splits.lines() * splits.extent * bytes);
  const auto of_lines = allocate_storage(context.device(), splits.lines() * bytes);

  views.exchange = Exchange::Measure;
  views.summaries = dense_lines(of_splits->handle(), splits, bytes);
  context.launch(function, launch, views);

  const LineShape values{splits.outer, splits.extent, splits.inner * sums};
  reduce_lines(context, reduction, values, dense_lines(of_splits->handle(), values, bytes / sums),
               of_lines->handle());

  views.exchange = Exchange::Apply;
  views.summaries = dense_lines(of_lines->handle(), {shape.outer, 1, shape.inner}, bytes);
  context.launch(function, launch, views);
}

void launch_pass(Context& context, RowKernel kernel, const LineShape& shape, RowArguments views) {
  choose_loads(kernel, shape, views);
  const KernelKey key{is_norm(kernel.op) ? "normalize" : "softmax",
                      {static_cast<int64_t>(kernel.op), static_cast<int64_t>(kernel.dtype),
                       kernel.backward, kernel.width, kernel.slots}};
  const Function function = context.kernel(key, [&] { return kernel.source(); });

  const RowPlan plan = plan_teams(context.hardware(), kernel, shape);
  views.teams = plan.teams;
  Launch launch = launch_of(plan.teams, plan.threads);
  if (!plan.fits_cluster) return launch_in_passes(context, function, launch, kernel, shape, views);
  launch.cluster = plan.teams.splits;
  views.exchange = launch.cluster > 1 ? Exchange::Cluster : Exchange::None;
  context.launch(function, launch, views);
}

// Forward reads `first` alone.
RowArguments arguments_of(const Lines& first, const Lines& second, const Lines& result) {
  RowArguments views{};
  views.inputs[0] = first;
  views.inputs[1] = second;
  views.result = result;
  return views;
}

// A view of [rows, extent] or [extent], which may be absent.
Lines rows_of(View view) {
  if (view.storage == nullptr) return {};
  const bool has_rows = view.shape.size() == 2;
  view.strides = {has_rows ? view.strides[0] : 0, view.strides[-1], 0};
  view.shape = {has_rows ? view.shape[0] : 1, view.shape[-1], 1};
  return lines_of(view);
}

RowOp softmax_op(bool log) { return log ? RowOp::LogSoftmax : RowOp::Softmax; }
RowOp norm_op(bool centered) { return centered ? RowOp::LayerNorm : RowOp::RmsNorm; }

}  // namespace

std::string RowKernel::source() const {
  return concat(defining_t(dtype), "constexpr bool kBackward = ", backward,
                is_norm(op) ? ", kCentered = " : ", kLog = ",
                op == RowOp::LayerNorm || op == RowOp::LogSoftmax,
                ";\nconstexpr int kWidth = ", width, ", kSlots = ", slots, ";\n#include \"rows/",
                is_norm(op) ? "norm" : "softmax", ".cuh\"\n");
}

void launch_softmax(Context& context, const SoftmaxDesc& desc) {
  const Lines input = lines_of(desc.input);
  launch_pass(context, {softmax_op(desc.log), desc.input.dtype}, line_shape(desc.output),
              arguments_of(input, input, lines_of(desc.output)));
}

void launch_softmax_backward(Context& context, const SoftmaxBackwardDesc& desc) {
  launch_pass(context, {softmax_op(desc.log), desc.grad.dtype, true}, line_shape(desc.result),
              arguments_of(lines_of(desc.grad), lines_of(desc.output), lines_of(desc.result)));
}

void launch_norm(Context& context, const NormDesc& desc) {
  const Lines input = rows_of(desc.input);
  RowArguments views = arguments_of(input, input, rows_of(desc.output));
  views.weight = rows_of(desc.weight);
  views.bias = rows_of(desc.bias);
  views.statistics = rows_of(desc.statistics);
  views.eps = desc.eps;
  launch_pass(context, {norm_op(desc.centered), desc.input.dtype},
              {desc.input.shape[0], desc.input.shape[1]}, views);
}

void launch_norm_backward(Context& context, const NormBackwardDesc& desc) {
  RowArguments views = arguments_of(rows_of(desc.grad), rows_of(desc.input), rows_of(desc.result));
  views.weight = rows_of(desc.weight);
  views.statistics = rows_of(desc.statistics);
  launch_pass(context, {norm_op(desc.centered), desc.input.dtype, true},
              {desc.input.shape[0], desc.input.shape[1]}, views);
}

}  // namespace tenfuse::cuda
