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

// Each merge is a pass over memory, and a radix sort takes three launches for each byte of a key. A
// top-k of few has little to merge.
bool prefers_radix(const ArgsortDesc& desc) {
  const LineShape shape = line_shape(desc.input);
  const int64_t bytes = itemsize(desc.input.dtype);
  return shape.extent >= kSortTile * bytes * bytes && shape.extent <= 1 << 30 &&
         shape.lines() * shape.extent >= bytes << 16 && desc.indices.shape[1] >= shape.extent / 64;
}

void radix_sort(Context& context, const ArgsortDesc& desc) {
  constexpr int64_t kDigits = 256, kInt = sizeof(int32_t);
  const DType dtype = desc.input.dtype;
  const LineShape shape = line_shape(desc.input);
  const int64_t bytes = itemsize(dtype), elements = shape.lines() * shape.extent;
  const int64_t tiles = ceil_div(shape.extent * bytes, arguments::kRadixTileBytes);
  const int64_t totals = shape.lines() * kDigits;
  const auto scratch = allocate_storage(
      context.device(), 2 * elements * (bytes + kInt) + totals * (tiles + 1) * kInt);
  char* const keys = static_cast<char*>(scratch->handle());
  char* const positions = keys + 2 * elements * bytes;
  int* const counts = reinterpret_cast<int*>(positions + 2 * elements * kInt);
  arguments::RadixArguments radix{.inner = make_divisor(shape.inner),
                                  .extent = static_cast<int>(shape.extent),
                                  .tiles = static_cast<int>(tiles),
                                  .shift = 0,
                                  .descending = desc.descending,
                                  .keys = lines_of(desc.input),
                                  .positions = {},
                                  .to = {},
                                  .counts = counts,
                                  .totals = counts + totals * tiles};
  const auto launch = [&](std::string_view entry, int64_t blocks) {
    const Function function = context.kernel({entry, {static_cast<int64_t>(dtype)}},
                                             [&] { return radix_sort_source(dtype); });
    context.launch(function, launch_of(blocks * arguments::kThreads), radix);
  };
  for (int64_t pass = 0; pass < bytes; ++pass) {
    const int64_t half = pass % 2 * elements;
    radix.to.keys = line_after_line(keys + half * bytes, shape, bytes);
    radix.to.positions = line_after_line(positions + half * kInt, shape, kInt);
    if (pass == bytes - 1) radix.to = {{}, lines_of(desc.indices), 0, desc.indices.shape[1]};
    launch("count_digits", shape.lines() * tiles);
    launch("scan_digits", totals);
    launch("move_by_digit", shape.lines() * tiles);
    radix.shift += 8;
    radix.keys = radix.to.keys;
    radix.positions = radix.to.positions;
  }
}

}  // namespace

std::string radix_sort_source(DType dtype) {
  return concat(defining_t(dtype), "#include \"rows/radix_sort.cuh\"\n");
}

std::string sort_source(DType dtype) {
  return concat(defining_t(dtype), "#include \"rows/sort.cuh\"\n");
}

void launch_argsort(Context& context, const ArgsortDesc& desc) {
  if (prefers_radix(desc)) return radix_sort(context, desc);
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
