#include "cuda/conv/direct.hpp"

#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/gemm/windows.hpp"
#include "cuda/rows/reduce.hpp"
#include "cuda/runtime/codegen.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse::cuda {
namespace {

constexpr int64_t kBlockThreads = 256;
constexpr int64_t kMostLanes = 64;
constexpr int64_t kMostWeightBytes = 48 << 10;
// What a thread keeps in registers: a row of taps, and the sums of the filters' gradient.
constexpr int64_t kMostTapRowBytes = 192;
constexpr int64_t kMostSumBytes = 400;

/// The constants of kernels/conv/strips.cuh.
struct StripShape {
  int16_t row_taps, column_taps, channels, width, lane_groups, windows;
  int8_t stride;
  bool whole_strips;
  int16_t load_width;

  int64_t terms() const { return int64_t{row_taps} * column_taps * channels; }
  std::array<int64_t, 2> words() const { return std::bit_cast<std::array<int64_t, 2>>(*this); }
  std::string text(DType dtype) const {
    return concat("using Element = ", type_name(dtype), ";\nconstexpr int kRowTaps = ", row_taps,
                  ", kColumnTaps = ", column_taps, ", kChannels = ", channels, ", kWidth = ", width,
                  ", kLaneGroups = ", lane_groups, ", kWindows = ", windows,
                  ", kStride = ", int{stride}, ", kWholeStrips = ", whole_strips,
                  ", kLoadWidth = ", load_width, ";\n");
  }
};

/// Whether each `width` channels of [N, rows, columns, channels] are an aligned pack.
bool is_packed(const View& view, int64_t width) {
  const int64_t bytes = itemsize(view.dtype);
  int64_t alignment = common_alignment(view.data(), {});
  for (int axis = 0; axis < 3; ++axis) {
    if (view.shape[axis] > 1)
      alignment = common_alignment(nullptr, {alignment, view.strides[axis] * bytes});
  }
  return view.strides[3] == 1 && alignment >= width * bytes;
}

arguments::StridedArray strided_array(const View& view) {
  arguments::StridedArray array{reinterpret_cast<char*>(view.data()), {}};
  for (int64_t axis = 0; axis < view.shape.size(); ++axis)
    array.strides[axis] = view.strides[axis] * itemsize(view.dtype);
  return array;
}

/// The groups whose inputs a lane of `width` outputs reads.
int64_t groups_of_lane(const Shape& filters, int64_t width) { return ceil_div(width, filters[1]); }

/// How many input pixels of such a lane fit its registers.
int64_t pixels_of_lane(const Shape& filters, DType dtype, int64_t width) {
  return kMostTapRowBytes / (groups_of_lane(filters, width) * filters[4] * itemsize(dtype));
}

/// The outputs of a lane: part of one group, or whole groups, whose row of taps fits.
int64_t lane_width(const Shape& filters, DType dtype, int64_t widest) {
  const int64_t members = filters[1];
  const auto suits = [&](int64_t width) {
    return filters[0] * members % width == 0 &&
           std::max(width, members) % std::min(width, members) == 0 &&
           pixels_of_lane(filters, dtype, width) >= filters[3];
  };
  int64_t width = std::min(widest, kPackBytes / itemsize(compute_type(dtype)));
  while (width > 1 && !suits(width)) width /= 2;
  return width;
}

/// The most of a lane's `inputs` channels that one load takes.
int64_t load_width_of(const View& images, int64_t inputs) {
  int64_t width = std::min(inputs & -inputs, kPackBytes / itemsize(images.dtype));
  while (width > 1 && !is_packed(images, width)) width /= 2;
  return width;
}

/// For result rows of `count` windows. Neighbouring windows share a strip if they share taps.
StripShape strip_shape(const View& images, const Shape& filters, const Windows& windows,
                       int64_t count, int64_t widest) {
  const int64_t channels = filters[4], taps = filters[3], stride = windows.columns.stride;
  const int64_t width = lane_width(filters, images.dtype, widest);
  const int64_t groups = groups_of_lane(filters, width);
  const int64_t load_width = load_width_of(images, groups * channels);
  // A load of less than a register still takes a whole one.
  const int64_t pixels = pixels_of_lane(filters, images.dtype, width) /
                         (load_width * itemsize(images.dtype) < 4 ? 2 : 1);
  const bool shares_taps = windows.columns.dilation == 1 && stride <= std::min<int64_t>(taps, 2);
  const int64_t most = shares_taps ? std::clamp<int64_t>((pixels - taps) / stride + 1, 1, 8) : 1;
  const int64_t each = ceil_div(count, ceil_div(count, most));
  const auto small = [](int64_t value) { return static_cast<int16_t>(value); };
  return {.row_taps = small(filters[2]),
          .column_taps = small(taps),
          .channels = small(channels),
          .width = small(width),
          .lane_groups = small(groups),
          .windows = small(each),
          .stride = static_cast<int8_t>(each > 1 ? stride : 1),
          .whole_strips = count % each == 0,
          .load_width = small(load_width)};
}

/// How either kernel shares out a convolution.
struct StripPlan {
  /// `results` is [N, rows, columns, outputs]. A lane has at most `widest` outputs.
  StripPlan(const View& images, const Shape& filters, const Shape& results, const ConvAxis& rows,
            const ConvAxis& columns, int64_t widest)
      : windows(make_windows(
            images,
            {filters[0], results[0], results[1], results[2], filters[2], filters[3], filters[4]},
            rows, columns)),
        shape(strip_shape(images, filters, windows, results[2], widest)),
        lane_bytes(shape.terms() * shape.width * itemsize(compute_type(images.dtype))) {
    const int64_t all_lanes = results[3] / shape.width;
    across = ceil_div(all_lanes, std::min(kMostLanes, kMostWeightBytes / lane_bytes - 1));
    const int64_t lanes = ceil_div(all_lanes, across), in_row = ceil_div(results[2], shape.windows);
    strips = {.count = static_cast<int>(results[0] * results[1] * in_row),
              .slots = static_cast<int>(kBlockThreads / lanes),
              .in_row = make_small_divisor(in_row),
              .lanes = make_small_divisor(lanes),
              .outputs = static_cast<int>(results[3]),
              .group_outputs = make_small_divisor(filters[1])};
  }

  /// `parts` blocks for each block of lanes, in as many rows as make at most `blocks` in all.
  Launch launch(int64_t parts, int64_t blocks) const {
    const int64_t turns = ceil_div(strips.count, strips.slots);
    const int64_t rows = std::max<int64_t>(blocks / (across * parts), 1);
    return {.grid = {linear_grid(across * parts).x,
                     static_cast<unsigned>(ceil_div(turns, ceil_div(turns, rows)))},
            .block = {kBlockThreads},
            .overlap = true};
  }

  Windows windows;
  StripShape shape;
  arguments::Strips strips{};
  /// The weights of one lane.
  int64_t lane_bytes;
  /// The blocks that all the lanes take.
  int64_t across = 0;
};

struct DirectKernel {
  explicit DirectKernel(const DirectConvDesc& desc)
      : plan(desc.images, desc.filters.shape, desc.outputs[0].shape, desc.rows, desc.columns, 4) {
    int slot = 0;
    const auto add = [&](const View& view, InputSource source) {
      // As in a map, a position's addresses are its values.
      const bool in_memory = source == InputSource::Memory;
      const int64_t bytes = in_memory ? itemsize(view.dtype) : 1;
      arguments::MapOperand& operand = operands[slot];
      operand.data = in_memory ? reinterpret_cast<char*>(view.data()) : nullptr;
      operand.step = view.strides[3] * bytes;
      for (int axis = 0; axis < 4; ++axis) operand.strides[axis] = view.strides[axis] * bytes;
      if (source == InputSource::Accumulator) accumulator = slot;
      if (in_memory && is_packed(view, plan.shape.width)) packed |= 1 << slot;
      if (view.strides[2] == 0) same_in_row |= 1 << slot;
      ++slot;
    };
    auto view = desc.inputs.begin();
    for (const ProgramArgument& input : desc.program.inputs()) add(*view++, input.source);
    for (const View& output : desc.outputs) add(output, InputSource::Memory);
  }

  std::string source(const DirectConvDesc& desc) const {
    return concat(program_source(desc.program), plan.shape.text(desc.images.dtype),
                  "constexpr bool kWhole = true;\nconstexpr int kAccumulator = ", accumulator,
                  ";\nconstexpr uint32 kBroadcast = 0, kPacked = ", packed,
                  ", kSameInRow = ", same_in_row, ";\n#include \"conv/direct.cuh\"\n");
  }

  StripPlan plan;
  std::array<arguments::MapOperand, kMaxInputs + kMaxOutputs> operands;
  int accumulator = -1;
  int packed = 0, same_in_row = 0;
};

struct WgradKernel {
  explicit WgradKernel(const DirectConvWgradDesc& desc)
      : most_sums(kMostSumBytes / itemsize(compute_type(desc.grad.dtype))),
        plan(desc.images, desc.d_filters.shape, desc.grad.shape, desc.rows, desc.columns,
             widest(desc.d_filters.shape)),
        rows_at_once(plan.shape.terms() * plan.shape.width <= most_sums ? plan.shape.row_taps : 1),
        grad_width(is_packed(desc.grad, plan.shape.width) ? plan.shape.width : 1) {}

  /// The sums of whole filters, for two outputs or more, else of one row of taps.
  int64_t widest(const Shape& filters) const {
    const int64_t row = filters[3] * filters[4], whole = filters[2] * row;
    const int64_t fitting = most_sums / (2 * whole <= most_sums ? whole : row);
    return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(fitting)));
  }

  std::string source(DType dtype) const {
    return concat("#include \"common/numeric.cuh\"\n", plan.shape.text(dtype),
                  "constexpr int kRowsAtOnce = ", rows_at_once, ", kGradWidth = ", grad_width,
                  ";\n#include \"conv/direct_wgrad.cuh\"\n");
  }

  int64_t most_sums;
  StripPlan plan;
  int64_t rows_at_once, grad_width;
};

}  // namespace

bool suits_direct_conv(const Shape& filters) {
  constexpr int64_t kMostWeightsPerTap = 64, kMostInRow = 48, kMostTerms = 1024;
  return filters.numel() > 0 && filters[0] > 1 && filters[1] * filters[4] <= kMostWeightsPerTap &&
         filters[3] * filters[4] <= kMostInRow && filters.range(2, 5).numel() <= kMostTerms;
}

std::string direct_conv_source(const DirectConvDesc& desc) {
  return DirectKernel(desc).source(desc);
}

std::string direct_conv_wgrad_source(const DirectConvWgradDesc& desc) {
  return WgradKernel(desc).source(desc.grad.dtype);
}

void launch_direct_conv(Context& context, const DirectConvDesc& desc) {
  const DirectKernel kernel(desc);
  const StripPlan& plan = kernel.plan;
  const auto words = plan.shape.words();
  const Function function =
      context.kernel({"conv_direct",
                      {desc.program.id(), static_cast<int64_t>(desc.images.dtype), words[0],
                       words[1], kernel.packed, kernel.same_in_row}},
                     [&] { return KernelSource(kernel.source(desc), {desc.program}); });
  Launch launch = plan.launch(1, 2 * int64_t{context.hardware().multiprocessors});
  launch.shared_bytes = (plan.strips.lanes.value + 1) * plan.lane_bytes;
  context.launch(function, launch, plan.windows, plan.strips, strided_array(desc.filters),
                 kernel.operands, pack_scalars(desc.program, desc.scalars));
}

void launch_direct_conv_wgrad(Context& context, const DirectConvWgradDesc& desc) {
  const WgradKernel kernel(desc);
  const StripPlan& plan = kernel.plan;
  const DType dtype = desc.grad.dtype, wide = compute_type(dtype);
  const auto words = plan.shape.words();
  const Function function = context.kernel(
      {"conv_direct_wgrad",
       {static_cast<int64_t>(dtype), words[0], words[1], kernel.rows_at_once, kernel.grad_width}},
      [&] { return kernel.source(dtype); });
  const Launch launch = plan.launch(plan.shape.row_taps / kernel.rows_at_once,
                                    2 * int64_t{context.hardware().multiprocessors});
  const LineShape shape = {1, launch.grid.y, desc.d_filters.shape.numel()};
  const std::shared_ptr<Storage> partials =
      allocate_storage(context.device(), shape.extent * shape.inner * itemsize(wide));
  context.launch(function, launch, plan.windows, plan.strips, strided_array(desc.grad),
                 partials->handle());
  reduce_lines(context, {.input = wide, .output = dtype}, shape,
               dense_lines(partials->handle(), shape, itemsize(wide)), desc.d_filters.data());
}

}  // namespace tenfuse::cuda
