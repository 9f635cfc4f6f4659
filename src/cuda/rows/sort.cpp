#include "cuda/rows/sort.hpp"

#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/runtime/codegen.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse::cuda {
namespace {

using arguments::kSortTile;
using arguments::Lines;

// What one launch writes.
struct Level {
  arguments::SortedRuns runs{};
  std::shared_ptr<Storage> scratch{};
};

// Each line is dense, so that a search stays within few cache lines.
Lines line_after_line(char* data, const LineShape& shape, int64_t bytes) {
  return {data, shape.inner * shape.extent * bytes, bytes, shape.extent * bytes};
}

// No run keeps more elements than the result has, which leaves a top-k little to merge.
Level make_level(const Context& context, const ArgsortDesc& desc, int64_t width) {
  const LineShape shape = line_shape(desc.input);
  Level level;
  level.runs.width_log2 = std::countr_zero(static_cast<uint64_t>(width));
  level.runs.kept = std::min(width, desc.indices.shape[1]);
  if (width >= shape.extent) {
    level.runs.positions = lines_of(desc.indices);
    return level;
  }
  const int64_t elements = shape.lines() * shape.extent;
  const int64_t key_bytes = itemsize(desc.input.dtype);
  const int64_t position_bytes = itemsize(DType::Int64);
  level.scratch = allocate_storage(context.device(), elements * (position_bytes + key_bytes));
  char* data = static_cast<char*>(level.scratch->handle());
  level.runs.positions = line_after_line(data, shape, position_bytes);
  level.runs.keys = line_after_line(data + elements * position_bytes, shape, key_bytes);
  return level;
}

}  // namespace

std::string sort_source(DType dtype) {
  return concat("#include \"common/numeric.cuh\"\nusing T = ", type_name(dtype),
                ";\n#include \"rows/sort.cuh\"\n");
}

void launch_argsort(Context& context, const ArgsortDesc& desc) {
  const DType dtype = desc.input.dtype;
  const auto kernel = [&](std::string_view entry) {
    return context.kernel({entry, {static_cast<int64_t>(dtype)}},
                          [&] { return sort_source(dtype); });
  };
  const LineShape shape = line_shape(desc.input);
  int64_t width = std::min<int64_t>(power_of_two_above(shape.extent), kSortTile);
  Level level = make_level(context, desc, width);
  arguments::SortArguments sort{.lines = shape.lines(),
                                .inner = make_divisor(shape.inner),
                                .extent = shape.extent,
                                .places = make_divisor(round_up(shape.extent, width)),
                                .kept = {},
                                .input = lines_of(desc.input),
                                .descending = desc.descending,
                                .from = {},
                                .to = level.runs};
  const int64_t tiles = ceil_div(sort.lines * sort.places.value, kSortTile);
  context.launch(kernel("sort_tiles"), launch_of(tiles * arguments::kThreads), sort);

  for (; width < shape.extent; width *= 2) {
    Level merged = make_level(context, desc, 2 * width);
    sort.from = level.runs;
    sort.to = merged.runs;
    sort.kept = make_divisor(sort.from.kept);
    sort.places = make_divisor(ceil_div(shape.extent, width) * sort.from.kept);
    context.launch(kernel("merge_runs"), launch_of(sort.lines * sort.places.value), sort);
    level = std::move(merged);
  }
}

}  // namespace tenfuse::cuda
