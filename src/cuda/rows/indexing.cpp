#include "cuda/rows/indexing.hpp"

#include <algorithm>
#include <atomic>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/runtime/codegen.hpp"

namespace tenfuse::cuda {
namespace {

// About what the largest GPU holds at once. Every further one would only read the indices again.
constexpr int64_t kResidentBlocks = 256;
constexpr int64_t kWarps = arguments::kThreads / 32;
// A thread's loop over this many indices is as short as one batch of an owner's.
constexpr int64_t kFewIndices = 8;

arguments::Indices indices_of(const View& view, int64_t extent, const char* op,
                              const IndexFaults& faults) {
  return {lines_of(view), view.dtype == DType::Int64, extent, op, faults.address()};
}

void add_atomically(Context& context, const IndexAddDesc& desc, const arguments::Indices& indices) {
  // Enough to be worth clearing the block's cache, and one round of its loads.
  constexpr int64_t kLeastPerBlock = 8 * arguments::kThreads;
  const LineShape shape = line_shape(desc.source);
  const int64_t elements = shape.lines() * shape.extent;
  const int64_t each = round_up(ceil_div(elements, 2 * kResidentBlocks), kLeastPerBlock);
  const arguments::AtomicAddArguments add{.elements = elements,
                                          .elements_per_block = each,
                                          .count = make_divisor(shape.extent),
                                          .inner = make_divisor(shape.inner),
                                          .target = lines_of(desc.target),
                                          .indices = indices,
                                          .source = lines_of(desc.source)};
  const DType dtype = desc.target.dtype;
  const Function function = context.kernel({"index_add_atomic", {static_cast<int64_t>(dtype)}},
                                           [&] { return atomic_add_source(dtype); });
  context.launch(function, launch_of(ceil_div(elements, each) * arguments::kThreads), add);
}

}  // namespace

IndexFaults::IndexFaults(const Context& context) {
  const Context::Current current(context);
  const RelaxedCapture relaxed;
  void* memory = nullptr;
  check(driver().cuMemHostAlloc(&memory, sizeof(*fault_), kHostAllocPortable | kHostAllocDeviceMap),
        "allocating host memory");
  fault_ = new (memory) arguments::IndexFault{};
}

void IndexFaults::raise_pending() const {
  const std::atomic_ref op(fault_->op);
  if (op.load() == nullptr) return;
  if (const char* name = op.exchange(nullptr)) {
    fail<IndexOutOfRange>(name, "index ", fault_->index, " is outside [0, ", fault_->extent, ")");
  }
}

std::string index_select_source(int64_t element_bytes) {
  return concat("constexpr int kBytes = ", element_bytes,
                ";\n#include \"rows/index_select.cuh\"\n");
}

std::string index_add_source(DType dtype) {
  return concat(defining_t(dtype), "#include \"rows/index_add.cuh\"\n");
}

std::string atomic_add_source(DType dtype) {
  return concat(defining_t(dtype), "#include \"rows/index_add_atomic.cuh\"\n");
}

void launch_index_select(Context& context, const IndexFaults& faults, const IndexSelectDesc& desc) {
  LineShape shape = line_shape(desc.output);
  const arguments::Indices indices = indices_of(desc.indices, desc.input.shape[1], desc.op, faults);
  auto* const output = reinterpret_cast<char*>(desc.output.data());
  arguments::Lines input = lines_of(desc.input);
  int64_t bytes = itemsize(desc.input.dtype);
  if (input.inner_stride == bytes && indices.view.inner_stride == 0) {
    // A dense run that shares an index moves as few, wide elements.
    const int64_t run = shape.inner * bytes;
    bytes = std::min(common_alignment(input.data, {input.outer_stride, input.stride}),
                     common_alignment(output, {run}));
    shape.inner = run / bytes;
    input.inner_stride = bytes;
  }
  const arguments::IndexSelectArguments select{shape.lines() * shape.extent,
                                               make_divisor(shape.extent),
                                               make_divisor(shape.inner),
                                               input,
                                               indices,
                                               output};
  const Function function =
      context.kernel({"index_select", {bytes}}, [&] { return index_select_source(bytes); });
  context.launch(function, launch_of(select.elements), select);
}

void launch_index_add(Context& context, const IndexFaults& faults, const IndexAddDesc& desc) {
  const LineShape shape = line_shape(desc.source);
  const int64_t rows = desc.target.shape[1];
  const arguments::Indices indices = indices_of(desc.indices, rows, desc.op, faults);
  if (is_integer(desc.target.dtype) && shape.extent > kFewIndices)
    return add_atomically(context, desc, indices);
  const int columns = indices.view.inner_stride == 0 ? arguments::kOwnerColumns : 1;
  const int64_t strips = shape.outer * ceil_div(shape.inner, columns);
  const int64_t useful_groups = std::min(rows, shape.extent / kFewIndices) / kWarps;
  const int64_t groups =
      power_of_two_above(std::min(kResidentBlocks / strips / 2 + 1, useful_groups));
  const bool by_line =
      shape.extent <= kFewIndices || (columns == 1 && strips >= kResidentBlocks * kWarps);

  const arguments::IndexAddArguments add{.outer = shape.outer,
                                         .count = shape.extent,
                                         .inner = shape.inner,
                                         .target = lines_of(desc.target),
                                         .indices = indices,
                                         .source = lines_of(desc.source),
                                         .columns = columns,
                                         .groups = static_cast<int>(groups)};
  const DType dtype = desc.target.dtype;
  const KernelKey key{by_line ? "index_add_by_line" : "index_add_by_owner",
                      {static_cast<int64_t>(dtype)}};
  const Function function = context.kernel(key, [&] { return index_add_source(dtype); });
  context.launch(function,
                 launch_of(by_line ? shape.lines() : strips * groups * arguments::kThreads), add);
}

}  // namespace tenfuse::cuda
