#include "cuda/rows/scan.hpp"

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/runtime/codegen.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse::cuda {
namespace {

using arguments::Lines;

bool is_packed(const Lines& view, int64_t bytes) {
  return view.stride == bytes &&
         common_alignment(view.data, {view.outer_stride, view.inner_stride}) == kPackBytes;
}

// A line of several splits is read twice: first for the splits' totals, whose own scan then gives
// each split its start.
void scan_lines(Context& context, const Function& function, int64_t bytes, const LineShape& shape,
                const Lines& input, const Lines& output) {
  const LineShape runs{shape.outer, ceil_div(shape.extent, kPackBytes / bytes), shape.inner};
  arguments::ScanArguments scan{.teams = plan_reduction(runs, shape.inner > 1, 1),
                                .extent = shape.extent,
                                .input = input,
                                .output = {},
                                .totals = {},
                                .packs_input = is_packed(input, bytes),
                                .packs_output = is_packed(output, bytes)};
  std::shared_ptr<Storage> totals;
  if (scan.teams.splits > 1) {
    const LineShape splits{shape.outer, scan.teams.splits, shape.inner};
    totals = allocate_storage(context.device(), splits.lines() * splits.extent * bytes);
    scan.totals = dense_lines(totals->handle(), splits, bytes);
    context.launch(function, launch_of(scan.teams), scan);
    scan_lines(context, function, bytes, splits, scan.totals, scan.totals);
  }
  scan.output = output;
  context.launch(function, launch_of(scan.teams), scan);
}

}  // namespace

std::string scan_source(DType dtype, bool product) {
  return concat(defining_t(dtype), "constexpr bool kProduct = ", product,
                ";\n#include \"rows/scan.cuh\"\n");
}

void launch_scan(Context& context, const ScanDesc& desc) {
  const DType dtype = desc.input.dtype;
  const Function function = context.kernel({"scan", {static_cast<int64_t>(dtype), desc.product}},
                                           [&] { return scan_source(dtype, desc.product); });
  scan_lines(context, function, itemsize(dtype), line_shape(desc.input), lines_of(desc.input),
             lines_of(desc.output));
}

}  // namespace tenfuse::cuda
