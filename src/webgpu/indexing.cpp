#include "webgpu/indexing.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "webgpu/codegen.hpp"
#include "webgpu/sort.hpp"

namespace tenfuse::webgpu {
namespace {

// Where `Indexer::describe` puts them.
constexpr size_t kTable = 0;
constexpr size_t kSelected = 1;

// A thread of index_add.wgsl may loop over every index of its launch.
constexpr int64_t kIndicesPerLaunch = 16384;
// A loop over this many takes about as long as the launches of a sort.
constexpr int64_t kFewIndices = 32;

struct Record {
  uint32_t is_set;
  uint32_t op;
  int64_t index;
  int64_t extent;
};
static_assert(sizeof(Record) == Indexer::kRecordBytes);

/// Copying needs only the size of an element, so dtypes can share a kernel.
View as_bits(View view) {
  if (itemsize(view.dtype) == 4) view.dtype = DType::Int32;
  if (itemsize(view.dtype) == 1) view.dtype = DType::UInt8;
  return view;
}

/// A broadcast table can have any number of rows, so it must not be walked a window at a time.
bool is_one_row(const View& table) { return table.shape[1] > 1 && table.strides[1] == 0; }

}  // namespace

Indexer::Indexer(Runner& runner, Queue& queue, Device device, Buffer record)
    : runner_(runner),
      queue_(queue),
      record_(device, std::move(record), kRecordBytes, Storage::Kind::Borrowed) {}

Launch Indexer::describe(const char* op, const View& table, const View& indices,
                         const View& selected, const Box& box) {
  const Box items = box.on_axes({0, 1, 2});
  const int64_t extent = table.shape[1];
  // With no rows every index is bad, so any buffer can stand in for the table, which has none.
  const View rows = extent > 0 ? slice(table, box.on_axes({0, 3, 2}))
                               : View{selected.storage, 0, table.dtype, {1}, {0}};
  Launch launch = {.files = {"indices.wgsl", nullptr, "per_place.wgsl"},
                   .settings = {{.name = "index_type", .text = type_suffix(indices.dtype)},
                                {.name = "value_type", .text = type_suffix(table.dtype)}},
                   .arguments = {{"index_count", box.shape[1]},
                                 {"extent_low", extent},
                                 {"extent_high", extent >> 32},
                                 {"window_low", box.origin[3]},
                                 {"window_high", box.origin[3] >> 32},
                                 {"window_size", box.shape[3]},
                                 {"is_one_row", int64_t{is_one_row(table)}}},
                   .operands = {{"table", rows},
                                {"selected", slice(selected, items)},
                                {"indices", slice(indices, items)}},
                   .grid = items.shape,
                   .work = items.shape.numel()};
  add_fault_record(launch, op);
  return launch;
}

void Indexer::add_fault_record(Launch& launch, const char* op) {
  launch.files.back() = "fault.wgsl";
  launch.arguments.push_back({"op", op_number(op)});
  launch.operands.push_back(
      {"fault", {&record_, 0, DType::Int32, {kRecordBytes / 4}, {1}}, Role::Atomic});
}

void Indexer::select(const IndexSelectDesc& desc) {
  Shape shape = desc.output.shape;
  shape.push_back(is_one_row(desc.input) ? 1 : desc.input.shape[1]);
  runner_.run(shape, {}, [&](const Box& box) {
    Launch launch = describe(desc.op, as_bits(desc.input), desc.indices, as_bits(desc.output), box);
    launch.files[1] = "index_select.wgsl";
    Operand& table = launch.operands[kTable];
    Operand& selected = launch.operands[kSelected];
    selected.role = Role::Write;
    table.packed = selected.packed = launch.work >= kFewElements && desc.indices.strides[2] == 0 &&
                                     is_packed(table.view, -1) && is_packed(selected.view, -1);
    const int width = table.packed ? 4 : 1;
    launch.set_width(width);
    launch.grid[-1] /= width;
    launch.one_thread_per_place();
    return launch;
  });
  expect_faults();
}

void Indexer::add(const IndexAddDesc& desc) {
  const Hardware& hardware = runner_.hardware();
  const Shape& shape = desc.source.shape;
  // A sort gives a GPU more threads than it has lines. A CPU has no use for them.
  const bool sorts = hardware.kind != AdapterKind::Software && shape[1] > kFewIndices &&
                     shape[0] * shape[2] < hardware.busy_threads();
  int64_t batch = kIndicesPerLaunch;
  if (sorts) {
    batch = std::min({batch, longest_run(desc.source, 1, hardware),
                      hardware.binding_bytes / 2 / itemsize(DType::Int64)});
  }
  for (int64_t first = 0; first < shape[1]; first += batch) {
    const Box box{{0, first, 0}, {shape[0], std::min(batch, shape[1] - first), shape[2]}};
    add_batch({desc.op, desc.target, slice(desc.indices, box), slice(desc.source, box)}, sorts);
  }
  expect_faults();
}

void Indexer::add_batch(const IndexAddDesc& desc, bool sorts) {
  Shape shape = desc.source.shape;
  shape.push_back(desc.target.shape[1]);
  const SortedLines sorted = sorts ? sort_lines(runner_, desc.indices, false) : SortedLines{};
  runner_.run(shape, {1, sorts ? shape[1] : 1, 1, 1}, [&](const Box& box) {
    Launch launch =
        describe(desc.op, desc.target, sorts ? sorted.keys.view : desc.indices, desc.source, box);
    launch.files[1] = "index_add.wgsl";
    launch.settings.push_back({"sorted", sorts});
    launch.operands[kTable].role = Role::Write;
    if (sorts) {
      launch.operands.push_back(
          {"positions", slice(sorted.positions.view, box.on_axes({0, 1, 2}))});
    } else {
      launch.grid[1] = 1;
    }
    launch.one_thread_per_place();
    return launch;
  });
}

void Indexer::check() {
  if (!has_run_.exchange(false)) return;
  Block& block = *static_cast<Block*>(record_.handle());
  const std::lock_guard lock(mutex_);
  Record record{};
  queue_.download(block, 0, reinterpret_cast<std::byte*>(&record), sizeof(record));
  if (record.is_set == 0) return;
  const Record cleared{};
  queue_.upload(reinterpret_cast<const std::byte*>(&cleared), block, 0, sizeof(cleared), false);
  fail<IndexOutOfRange>(ops_[record.op], "index ", record.index,
                        " is out of range for an axis of size ", record.extent);
}

int64_t Indexer::op_number(const char* op) {
  const std::lock_guard lock(mutex_);
  if (std::ranges::count(ops_, op) == 0) ops_.push_back(op);
  return std::ranges::find(ops_, op) - ops_.begin();
}

}  // namespace tenfuse::webgpu
