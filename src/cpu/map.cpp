#include <algorithm>
#include <cstdlib>
#include <optional>

#include "cpu/grid.hpp"
#include "cpu/interpreter.hpp"
#include "cpu/kernels/strip.hpp"
#include "cpu/operations.hpp"
#include "cpu/strip_program.hpp"
#include "cpu/thread_pool.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cpu {
namespace {

constexpr int64_t kMostTasks = 256;
/// The most cells along an axis that is summed; each has a set of totals.
constexpr int64_t kMostCellsPerSum = 32;

/// The axis other than `except` along which some input is dense, if any.
std::optional<int64_t> dense_axis(const MapDesc& desc, int64_t except) {
  for (int64_t axis = 0; axis < desc.shape.size(); ++axis) {
    if (axis == except || desc.shape[axis] < 8) continue;
    for (const View& input : desc.inputs) {
      if (input.strides[axis] == 1 && std::abs(input.strides[except]) > 1) return axis;
    }
  }
  return std::nullopt;
}

/// Columns are the last axis, unless it would fill little of a vector. Rows are the axis that makes
/// a block a plain transposition, else the nearest one that is not short.
Planes choose_planes(const MapDesc& desc, bool has_sums) {
  const Shape& shape = desc.shape;
  const int64_t last = shape.size() - 1;
  if (last == 0) return {Planes::kNoAxis, 0};
  if (has_sums) return {0, 1};
  int64_t other = last - 1;
  for (int64_t axis = last - 2; axis >= 0; --axis) {
    if (shape[other] * shape[last] < 2048 && shape[axis] > shape[other]) other = axis;
  }
  if (shape[last] < 8 && shape[other] > shape[last]) return {last, other};
  return {dense_axis(desc, last).value_or(other), last};
}

/// Depends on the problem alone, as sums need. Strips gain nothing from tall cells, and memory is
/// quickest in long runs.
Extent choose_cell(const BoundProgram& bound, bool in_strips, Extent whole, int64_t planes) {
  const int64_t elements = std::max(static_cast<int64_t>(kCyclesPerShare / bound.program.cycles),
                                    planes * whole.rows * whole.columns / kMostTasks);
  const int64_t row_granule = in_strips && !bound.sums_rows() ? 1 : kChunk;
  const int64_t least_rows = std::min(whole.rows, row_granule);
  const int64_t across = ceil_div(whole.columns, ceil_div(elements, least_rows));
  Extent cell = {0, round_up(ceil_div(whole.columns, across), kCacheLine)};
  cell.rows = round_up(ceil_div(elements, std::min(cell.columns, whole.columns)), row_granule);
  for (const ProgramOutput& output : bound.kinds) {
    if (output.axis == ReduceAxis::Rows) {
      cell.rows = std::max({cell.rows, 4 * kChunk, ceil_div(whole.rows, kMostCellsPerSum)});
    } else if (output.axis == ReduceAxis::Columns) {
      const int64_t least = round_up(whole.columns / kMostCellsPerSum + 1, kSummedColumns);
      cell.columns =
          get_batch_invariant() ? least : round_up(std::max(cell.columns, least), kSummedColumns);
    }
  }
  return cell;
}

/// A plain copy needs no interpreter, unless it is a transposition so large that it needs blocks.
void run_region(const BoundProgram& bound, const StripProgram* strips, int64_t plane,
                Region region) {
  if (const int64_t whole = region.extent.columns / kStrip * kStrip;
      strips != nullptr && whole > 0) {
    run_strips(*strips, bound, plane, {region.row, region.column, {region.extent.rows, whole}});
    region.column += whole;
    region.extent.columns -= whole;
    if (region.extent.columns == 0) return;
  }
  const CompiledProgram& program = bound.program;
  if (program.steps.size() == 1 && program.steps[0].kind == Step::Kind::Input &&
      program.results.size() == 1 && !program.has_sums) {
    const Matrix source = bound.planes.matrix(bound.inputs[0], plane).at(region);
    const Matrix target = bound.planes.matrix(bound.outputs[0], plane).at(region);
    if ((source.has_dense_rows() && target.has_dense_rows()) || region.extent.rows < kChunk ||
        region.extent.columns < kChunk) {
      return copy_block(source, target, region.extent);
    }
  }
  Interpreter(bound, plane).run(region);
}

void map_in_cells(const MapDesc& desc, BoundProgram& bound, const StripProgram* strips,
                  Extent whole, int64_t planes, double cycles) {
  const Extent cell = choose_cell(bound, strips != nullptr, whole, planes);
  std::optional<Sums> sums;
  if (bound.program.has_sums) bound.sums = &sums.emplace(desc.program, desc.outputs, whole, cell);
  const Grid grid(planes, whole, cell);
  // Small planes go to a thread many at a time: their rows may interleave, and share cache lines.
  const auto shares = static_cast<int64_t>(cycles / kCyclesPerShare);
  const int64_t batch = std::max<int64_t>(grid.size() / std::max<int64_t>(shares, 1), 1);
  const int64_t tasks = ceil_div(grid.size(), batch);
  parallel_for(tasks, workers_for(cycles, tasks), [&](int64_t task, int /*worker*/) {
    for (int64_t index = task * batch; index < std::min((task + 1) * batch, grid.size()); ++index) {
      const auto [plane, region] = grid[index];
      run_region(bound, strips, plane, region);
    }
  });
  if (sums) sums->finish();
}

}  // namespace

void map(const MapDesc& desc) {
  BoundProgram bound(desc, {});
  bound.planes = choose_planes(desc, bound.program.has_sums);
  const Extent whole = bound.planes.extent(desc.shape);
  const int64_t planes = bound.planes.count(desc.shape);
  const double cycles =
      bound.program.cycles * static_cast<double>(planes * whole.rows * whole.columns);
  const StripProgram* strips = strip_program_for(desc, bound);
  if (planes == 1 && cycles < kCyclesPerShare && !bound.program.has_sums) {
    return run_region(bound, strips, 0, {.extent = whole});
  }
  map_in_cells(desc, bound, strips, whole, planes, cycles);
}

}  // namespace tenfuse::cpu
