#include "cuda/rows/map.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/rows/reduce.hpp"
#include "cuda/runtime/codegen.hpp"
#include "expr/program_data.hpp"
#include "tenfuse/backend.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cuda {
namespace {

using arguments::MapOperand;
using arguments::MapSpace;

static_assert(arguments::kMaxAxes == kMaxRank);

// Up to here a thread takes one element: that is as quick, and one kernel serves every layout.
constexpr int64_t kMostSingleElements = 1 << 15;
// What a thread must have in flight for memory to run at full speed.
constexpr int64_t kBytesInFlight = 32;
constexpr int64_t kMostUnroll = 4;
constexpr int kMostSpreadElements = 8;
constexpr int kLargestMapBlock = 1024;
// See kernels/rows/map_sum.cuh.
constexpr int kSplitAxis = 2;

using Operands = std::array<MapOperand, kMaxInputs + kMaxOutputs>;

// How elements are grouped into items: `kernel.width` at a time along `axis`.
struct Grouping {
  MapKernel kernel;
  int64_t axis;
  // Whether an item's elements are neighbours. Otherwise neighbouring items' are.
  bool adjacent;
};

enum class Sums : uint8_t { None, OfRowsOnly, OfColumns };

Sums sums_of(const Program& program) {
  if (!has_reduction(program)) return Sums::None;
  return has_reduction(program, ReduceAxis::Rows) ? Sums::OfColumns : Sums::OfRowsOnly;
}

const char* entry_for(Sums sums) {
  return sums == Sums::None ? "map" : sums == Sums::OfColumns ? "map_sum" : "map_row_sum";
}

// Calls `visit(view, bit, is_input)` for the operands that are neither a position nor a sum.
template <class Visit>
void for_each_streamed(const MapDesc& desc, const Visit& visit) {
  const size_t inputs = desc.inputs.size();
  for (size_t slot = 0; slot < inputs; ++slot) {
    if (desc.program.inputs()[slot].source == InputSource::Memory)
      visit(desc.inputs[slot], 1u << slot, true);
  }
  for (size_t slot = 0; slot < desc.outputs.size(); ++slot) {
    if (desc.program.outputs()[slot].axis == ReduceAxis::None)
      visit(desc.outputs[slot], 1u << (inputs + slot), false);
  }
}

bool is_packable(const View& view, int64_t axis, int64_t width) {
  const int64_t bytes = itemsize(view.dtype);
  int64_t strides = view.shape[axis];
  for (int64_t other = 0; other < view.shape.size(); ++other) {
    if (other != axis && view.shape[other] > 1) strides |= view.strides[other];
  }
  return view.strides[axis] == 1 &&
         common_alignment(view.data(), {strides * bytes}) >= width * bytes;
}

// What items of neighbouring elements along `axis` would be like.
struct Packing {
  MapKernel kernel;
  // The operands that would move element by element.
  uint32_t loose = 0;
  // For each element.
  int64_t read_bytes = 0;
};

Packing try_packing(const MapDesc& desc, int64_t axis, bool sums) {
  Packing packing{{desc.program}};
  MapKernel& kernel = packing.kernel;
  // A block adds up its items in shared memory, which 16 sums a thread would crowd.
  int64_t widest = sums ? 2 : 1;
  for_each_streamed(desc, [&](const View& view, uint32_t bit, bool is_input) {
    if (is_input && view.strides[axis] == 0) {
      kernel.broadcast |= bit;
    } else {
      widest = std::max(widest, itemsize(view.dtype));
      packing.read_bytes += is_input ? itemsize(view.dtype) : 0;
    }
  });
  kernel.width = static_cast<int>(kPackBytes / widest);
  kernel.whole = desc.shape[axis] % kernel.width == 0;
  for_each_streamed(desc, [&](const View& view, uint32_t bit, bool) {
    if ((kernel.broadcast & bit) == 0)
      (is_packable(view, axis, kernel.width) ? kernel.packed : packing.loose) |= bit;
  });
  const int64_t in_flight = sums ? 2 * kBytesInFlight : kBytesInFlight;
  const int64_t item_bytes = std::max<int64_t>(packing.read_bytes * kernel.width, 1);
  kernel.unroll = static_cast<int>(std::clamp<int64_t>(in_flight / item_bytes, 1, kMostUnroll));
  return packing;
}

// The axis along which some input is dense, if that is not the last. Items that run along it use
// more of each sector of that input, while neighbouring threads still write neighbouring elements.
std::optional<int64_t> transposed_axis(const MapDesc& desc) {
  std::optional<int64_t> found;
  for_each_streamed(desc, [&](const View& view, uint32_t, bool) {
    if (std::abs(view.strides[-1]) <= 1) return;
    for (int64_t axis = 0; axis + 1 < desc.shape.size(); ++axis) {
      if (view.strides[axis] == 1 && desc.shape[axis] >= kMostSpreadElements) found = axis;
    }
  });
  return found;
}

// Whether the 64 registers that a thread of the largest block has are enough.
bool is_light(const Program& program) {
  return program.inputs().size() + program.outputs().size() <= 5 &&
         program.instructions().size() <= 24;
}

Grouping choose_grouping(const MapDesc& desc, Sums kind) {
  const bool sums = kind != Sums::None;
  const int64_t last = desc.shape.size() - 1;
  // This one serves every size and layout, so a row's terms are always grouped alike.
  if (get_batch_invariant() && has_reduction(desc.program, ReduceAxis::Columns)) {
    return {{desc.program, kMostSpreadElements / 2}, last, false};
  }
  if (desc.shape.numel() <= kMostSingleElements) {
    if (kind == Sums::OfRowsOnly && is_light(desc.program))
      return {{.program = desc.program, .unroll = 4, .threads = kLargestMapBlock}, last, false};
    return {{.program = desc.program, .unroll = sums ? 2 : 1}, last, false};
  }
  const Packing packing = try_packing(desc, last, sums);
  if (packing.kernel.whole && packing.loose == 0) return {packing.kernel, last, true};
  if (const auto axis = sums ? std::nullopt : transposed_axis(desc)) {
    return {try_packing(desc, *axis, sums).kernel, *axis, true};
  }
  const bool is_heavy = packing.read_bytes * kMostSpreadElements > kBytesInFlight;
  return {{desc.program, is_heavy ? kMostSpreadElements / 2 : kMostSpreadElements}, last, false};
}

// The kernel's arguments. Only the entries that it reads are set, since this is on every launch.
class MapArguments {
 public:
  MapArguments(const MapDesc& desc, const Grouping& grouping)
      : scalars(pack_scalars(desc.program, desc.scalars)),
        grouping_(grouping),
        axes_(desc.shape.size()),
        items_along_(ceil_div(desc.shape[grouping.axis], grouping.kernel.width)) {
    space.items = 1;
    space.axes = static_cast<int>(axes_);
    for (int64_t axis = 0; axis < axes_; ++axis) {
      const int64_t size = axis == grouping.axis ? items_along_ : desc.shape[axis];
      space.items *= size;
      space.sizes[axes_ - 1 - axis] = make_divisor(size);
    }
    Strides unit = Strides::filled(axes_, 0);
    unit[grouping.axis] = 1;
    describe(space.within, nullptr, unit, 1);
    space.limit = desc.shape[grouping.axis];

    MapOperand* operand = operands.data();
    const ProgramArgument* argument = desc.program.inputs().data();
    for (const View& view : desc.inputs) {
      if (argument++->source == InputSource::Position) {
        describe(*operand++, nullptr, view.strides, 1);
      } else {
        describe(*operand++, view.data(), view.strides, itemsize(view.dtype));
      }
    }
    for (const View& view : desc.outputs) {
      describe(*operand++, view.data(), view.strides, itemsize(view.dtype));
    }
  }

  void describe(MapOperand& operand, void* data, const Strides& strides, int64_t bytes) const {
    operand.data = static_cast<char*>(data);
    for (int64_t axis = 0; axis < axes_; ++axis) {
      operand.strides[axes_ - 1 - axis] = strides[axis] * bytes;
    }
    arguments::Size& along = operand.strides[axes_ - 1 - grouping_.axis];
    operand.step = grouping_.adjacent ? along : along * items_along_;
    if (grouping_.adjacent) along *= grouping_.kernel.width;
  }

  MapSpace space;
  Operands operands;
  PackedScalars scalars;

 private:
  const Grouping& grouping_;
  int64_t axes_;
  int64_t items_along_;
};

// A summed output whose splits the kernel leaves in scratch memory, as [splits, sums].
struct PartialSums {
  std::shared_ptr<Storage> scratch;
  LineShape shape;
  const View* output;
  ReduceOp op;
};

// A team takes a row of items. One large block is quicker than splits and their reduction.
arguments::Teams plan_row_sums(int64_t rows, int64_t items, const MapKernel& kernel) {
  const LineShape shape{rows, items, 1};
  if (get_batch_invariant()) return plan_as_for_one_line(shape, kernel.unroll);
  if (kernel.threads > arguments::kThreads && items > kernel.threads)
    return make_teams(shape, kernel.threads, 1, items);
  return plan_reduction(shape, /*across=*/false, kernel.unroll);
}

void launch_with_sums(Context& context, const Function& function, const MapDesc& desc, Sums sums,
                      const MapKernel& kernel, MapArguments& map) {
  const int64_t rows = desc.shape[0];
  const int64_t items_per_row = map.space.sizes[0].value;
  const arguments::Teams teams =
      sums == Sums::OfRowsOnly
          ? plan_row_sums(rows, items_per_row, kernel)
          : plan_reduction({1, rows, items_per_row}, /*across=*/true, kernel.unroll);
  const int64_t splits_per_row =
      sums == Sums::OfRowsOnly ? teams.splits
                               : ceil_div(items_per_row, 1 << std::min(teams.spacing_log2, 5));

  std::vector<PartialSums> partials;
  for (size_t slot = 0; slot < desc.outputs.size(); ++slot) {
    const ReduceAxis sum = desc.program.outputs()[slot].axis;
    if (sum == ReduceAxis::None) continue;
    MapOperand& operand = map.operands[desc.inputs.size() + slot];
    const LineShape shape = sum == ReduceAxis::Rows ? LineShape{1, teams.splits, desc.shape[1]}
                                                    : LineShape{1, splits_per_row, rows};
    operand.strides[kSplitAxis] = 0;
    if (shape.extent == 1) continue;

    const int64_t bytes = itemsize(compute_type(desc.outputs[slot].dtype));
    auto scratch = allocate_storage(context.device(), shape.extent * shape.inner * bytes);
    map.describe(operand, scratch->handle(),
                 sum == ReduceAxis::Rows ? Strides{0, 1} : Strides{1, 0}, bytes);
    operand.strides[kSplitAxis] = shape.inner * bytes;
    partials.push_back(
        {std::move(scratch), shape, &desc.outputs[slot], desc.program.outputs()[slot].op});
  }

  const int64_t threads = std::max(arguments::kThreads, 1 << teams.size_log2);
  context.launch(function, launch_of(teams, threads), map.space, map.operands, map.scalars, teams);
  for (const auto& [scratch, shape, output, op] : partials) {
    const DType type = compute_type(output->dtype);
    reduce_lines(context, {.reducer = reducer_for(op), .input = type, .output = output->dtype},
                 shape, dense_lines(scratch->handle(), shape, itemsize(type)), output->data());
  }
}

}  // namespace

std::string MapKernel::source() const {
  return concat(program_source(program), "[[maybe_unused]] constexpr int kWidth = ", width,
                ", kUnroll = ", unroll, ", kMostThreads = ", threads,
                ";\nconstexpr bool kWhole = ", whole, ";\nconstexpr uint32 kPacked = ", packed,
                ", kBroadcast = ", broadcast, ";\n#include \"rows/", entry_for(sums_of(program)),
                ".cuh\"\n");
}

void launch_map(Context& context, const MapDesc& desc) {
  const Sums sums = sums_of(desc.program);
  const Grouping grouping = choose_grouping(desc, sums);
  const MapKernel& kernel = grouping.kernel;
  const KernelKey key{entry_for(sums),
                      {desc.program.id(), kernel.width, kernel.unroll, kernel.whole, kernel.packed,
                       kernel.broadcast, kernel.threads},
                      !get_batch_invariant()};
  const Function function =
      context.kernel(key, [&] { return KernelSource(kernel.source(), {desc.program}); });
  MapArguments map(desc, grouping);
  if (sums != Sums::None) return launch_with_sums(context, function, desc, sums, kernel, map);
  context.launch(function, launch_of(ceil_div(map.space.items, kernel.unroll)), map.space,
                 map.operands, map.scalars);
}

}  // namespace tenfuse::cuda
