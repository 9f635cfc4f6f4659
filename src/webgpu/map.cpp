#include "webgpu/map.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "expr/program_data.hpp"
#include "webgpu/program_operands.hpp"

namespace tenfuse::webgpu {
namespace {

/// The rows that one thread adds up, if the program sums over rows.
int64_t band_rows(const MapDesc& desc, const Hardware& hardware) {
  constexpr int64_t kBandRows = 16;
  // Scratch for the other kind of sum has rows of up to 8 bytes an element.
  const View widest{.dtype = DType::Int64, .strides = {desc.shape[1], 1}};
  int64_t rows = std::min(kBandRows, longest_run(widest, 0, hardware));
  for (const auto views : {desc.inputs, desc.outputs}) {
    for (const View& view : views) rows = std::min(rows, longest_run(view, 0, hardware));
  }
  return rows;
}

/// How far apart the columns lie that one thread adds up, or 0 if every term is stored. Threads
/// take several only where there are enough to spare.
int64_t column_step(const MapDesc& desc, const Hardware& hardware) {
  constexpr int64_t kTerms = 16;
  // Neighbouring threads still read whole cache lines.
  constexpr int64_t kLine = 32;
  if (!has_reduction(desc.program, ReduceAxis::Columns) ||
      has_reduction(desc.program, ReduceAxis::Rows))
    return 0;
  const int64_t columns = desc.shape[1];
  const auto row_fits = [&](const View& view) { return columns <= longest_run(view, 1, hardware); };
  const bool is_large =
      columns > kLine && desc.shape.numel() >= 4 * kTerms * hardware.busy_threads();
  const bool fits = row_fits({.dtype = DType::Int64, .strides = {0, 1}}) &&
                    std::ranges::all_of(desc.inputs, row_fits) &&
                    std::ranges::all_of(desc.outputs, row_fits);
  return is_large && fits ? round_up(ceil_div(columns, kTerms), kLine) : 0;
}

}  // namespace

void map(Runner& runner, const MapDesc& desc, DType accumulator) {
  const bool sums_rows = has_reduction(desc.program, ReduceAxis::Rows);
  const int64_t band = sums_rows ? band_rows(desc, runner.hardware()) : 1;
  const int64_t step = column_step(desc, runner.hardware());
  const ProgramOperands operands(runner, desc, band, ceil_div(desc.shape[0], band), step);

  const auto describe = [&](const Box& box) {
    Launch launch{.files = {"map.wgsl", "per_place.wgsl"},
                  .accumulator = accumulator,
                  .settings = {{"sums_columns", step > 0}},
                  .arguments = {{"band_rows", band},
                                {"rows", box.shape[0]},
                                {"column_step", step},
                                {"columns", box.shape[-1]}},
                  .grid = box.in_chunks(0, band).shape,
                  .work = box.shape.numel()};
    const int width = operands.add_to(launch, box, launch.work >= kFewElements);
    if (step > 0) launch.grid[-1] = step;
    launch.grid[-1] /= width;
    launch.one_thread_per_place();
    return launch;
  };

  const int64_t leftover = desc.shape[0] % 4;
  if (desc.shape.size() == 1 && desc.shape[0] > 64 * kFewElements && leftover != 0) {
    // A long vector is worth a second launch for the elements that fill no quad.
    const int64_t quads = desc.shape[0] - leftover;
    runner.run({quads}, {}, describe);
    runner.run({leftover}, {}, [&](const Box& box) {
      return describe({{quads + box.origin[0]}, box.shape});
    });
  } else if (step > 0) {
    runner.run(desc.shape, {1, desc.shape[1]}, describe);
  } else {
    runner.run(desc.shape, sums_rows ? Shape{band, 1} : Shape{}, describe);
  }
  operands.add_up_sums();
}

}  // namespace tenfuse::webgpu
