#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <optional>
#include <vector>

#include "cpu/grid.hpp"
#include "cpu/kernels/kernels.hpp"
#include "cpu/lines.hpp"
#include "cpu/operations.hpp"
#include "cpu/sums.hpp"
#include "cpu/thread_pool.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cpu {
namespace {

constexpr int64_t kMostLines = 1024;
constexpr int64_t kTaskElements = 32768;
/// Lines are cut into segments until there are this many tasks.
constexpr int64_t kEnoughTasks = 64;

/// How a reduction is cut up. It depends on the problem alone.
struct Cut {
  Planes planes;
  int64_t plane_count;
  Extent whole;
  bool across;
  /// Lines, and elements of each, for a task.
  Extent cell;
  int64_t segments;

  Cut(const View& input, int64_t least_along)
      : planes(planes_of_lines(input.shape)),
        plane_count(planes.count(input.shape)),
        whole(planes.extent(input.shape)) {
    const Matrix first = planes.matrix(input, 0);
    across = get_batch_invariant() ? whole.columns < least_along || input.shape[2] >= 8
                                   : goes_across(first, whole, least_along);
    const int64_t least_lines = first.has_dense_rows() && !across ? 1 : kChunk;
    cell.rows = across && first.has_dense_columns()
                    ? kMostLines
                    : std::clamp(kTaskElements / whole.columns, least_lines, kMostLines);
    cell.rows = std::min(cell.rows, whole.rows);
    const int64_t wanted = kEnoughTasks / (plane_count * ceil_div(whole.rows, cell.rows));
    const int64_t worthwhile = cell.rows * whole.columns / kTaskElements;
    cell.columns =
        round_up(ceil_div(whole.columns, std::max<int64_t>(std::min(wanted, worthwhile), 1)), 32);
    if (get_batch_invariant()) cell.columns = kTaskElements;
    segments = ceil_div(whole.columns, cell.columns);
  }

  /// Calls `body(plane, region)` for each task.
  template <class Body>
  void for_each_task(double cycles_per_element, const Body& body) const {
    const Grid grid(plane_count, whole, cell);
    const auto elements = static_cast<double>(plane_count * whole.rows * whole.columns);
    parallel_for(grid.size(), workers_for(elements * cycles_per_element, grid.size()),
                 [&](int64_t index, int /*worker*/) {
                   const Grid::Task task = grid[index];
                   body(task.plane, task.region);
                 });
  }

  /// Where a task's first line keeps its result, among those of [plane, segment, line].
  int64_t slot(int64_t plane, const Region& region) const {
    return (plane * segments + region.column / cell.columns) * whole.rows + region.row;
  }
  int64_t slots() const { return segments > 1 ? plane_count * segments * whole.rows : 0; }
};

/// Eight bytes: a double or an int64.
using Total = uint64_t;

void fold_lines(ReduceOp op, const Matrix& lines, Extent extent, bool across, Total* totals) {
  const FoldKernels fold = fold_kernels(op, compute_type(lines.dtype));
  start_totals(op, lines.dtype, totals, extent.rows);
  for_each_widened(across ? lines.transposed() : lines, across ? extent.transposed() : extent,
                   [&](const Matrix& values, const Region& piece) {
                     if (across) return fold.down(values, piece.extent, totals + piece.column);
                     fold.along(values, piece.extent, totals + piece.row);
                   });
}

/// For each column of `source`, its winner and the row of that.
template <class T>
void search_down(const Matrix& source, Extent extent, T* best, int64_t* index) {
  const ArgmaxKernel search = argmax_kernel(compute_type(source.dtype));
  for_each_widened(source, extent, [&](const Matrix& values, const Region& piece) {
    search(values, piece.extent, piece.row, best + piece.column, index + piece.column);
  });
}

template <class T>
struct Candidate {
  T value;
  int64_t index;

  void consider(const Candidate& other) {
    const bool is_nan = std::isnan(value), other_is_nan = std::isnan(other.value);
    const bool ties = other.value == value || (is_nan && other_is_nan);
    if (ties ? other.index < index : other_is_nan || other.value > value) *this = other;
  }
};

/// Folds the line into rows of a few lanes, finds each lane's winner, and compares those.
template <class T>
Candidate<T> search_along(const Matrix& line, int64_t length) {
  constexpr int64_t kLanes = 32;
  std::optional<Candidate<T>> winner;
  const auto search = [&](int64_t first, Extent extent) {
    std::array<T, kLanes> best;
    std::array<int64_t, kLanes> row;
    const Matrix folded = {line.at(0, first).data, line.dtype, kLanes * line.column_step,
                           line.column_step};
    search_down(folded, extent, best.data(), row.data());
    for (int64_t lane = 0; lane < extent.columns; ++lane) {
      const Candidate<T> candidate = {best[lane], first + row[lane] * kLanes + lane};
      if (!winner) winner = candidate;
      winner->consider(candidate);
    }
  };
  if (length >= kLanes) search(0, {length / kLanes, kLanes});
  if (length % kLanes != 0) search(length / kLanes * kLanes, {1, length % kLanes});
  return winner.value_or(Candidate<T>{});
}

template <class T>
void argmax_as(const ArgmaxDesc& desc) {
  const Cut cut(desc.input, 256);
  std::vector<Candidate<T>> candidates(cut.slots());
  const auto result = [&](int64_t plane, int64_t line) -> int64_t& {
    return *cut.planes.matrix(desc.output, plane).row<int64_t>(line);
  };
  cut.for_each_task(0.7, [&](int64_t plane, const Region& region) {
    const Matrix lines = cut.planes.matrix(desc.input, plane).at(region);
    const Matrix results = cut.planes.matrix(desc.output, plane).at(region.row, 0);
    std::array<T, kMostLines> best;
    std::array<int64_t, kMostLines> index;
    if (cut.across)
      search_down(lines.transposed(), region.extent.transposed(), best.data(), index.data());
    for (int64_t line = 0; line < region.extent.rows; ++line) {
      const Candidate<T> found = cut.across
                                     ? Candidate<T>{best[line], index[line]}
                                     : search_along<T>(lines.at(line, 0), region.extent.columns);
      if (cut.segments == 1) {
        *results.row<int64_t>(line) = found.index;
      } else {
        candidates[cut.slot(plane, region) + line] = {found.value, region.column + found.index};
      }
    }
  });
  for (int64_t plane = 0; cut.segments > 1 && plane < cut.plane_count; ++plane) {
    for (int64_t line = 0; line < cut.whole.rows; ++line) {
      Candidate<T>* first = &candidates[cut.slot(plane, {.row = line})];
      for (int64_t segment = 1; segment < cut.segments; ++segment)
        first->consider(first[segment * cut.whole.rows]);
      result(plane, line) = first->index;
    }
  }
}

}  // namespace

void reduce(const ReduceDesc& desc) {
  const Cut cut(desc.input, 32);
  const Scratch scratch(1, cut.slots() * int64_t{sizeof(Total)});
  Total* partial = reinterpret_cast<Total*>(scratch[0]);
  const auto results = [&](int64_t plane) {
    return cut.planes.matrix(desc.output, plane).transposed();
  };
  cut.for_each_task(0.3, [&](int64_t plane, const Region& region) {
    alignas(kCacheLine) Total totals[kMostLines];
    const int64_t count = region.extent.rows;
    fold_lines(desc.op, cut.planes.matrix(desc.input, plane).at(region), region.extent, cut.across,
               totals);
    if (cut.segments == 1) return store_totals(totals, results(plane).at(0, region.row), count);
    std::memcpy(partial + cut.slot(plane, region), totals, count * sizeof(Total));
  });

  const DType type = total_type(desc.input.dtype);
  for (int64_t plane = 0; cut.segments > 1 && plane < cut.plane_count; ++plane) {
    Total* first = partial + cut.slot(plane, {});
    const Matrix rest = Matrix::dense(first + cut.whole.rows, type, cut.whole.rows);
    fold_kernels(desc.op, type).down(rest, {cut.segments - 1, cut.whole.rows}, first);
    store_totals(first, results(plane), cut.whole.rows);
  }
}

void argmax(const ArgmaxDesc& desc) {
  if (is_floating(desc.input.dtype)) return argmax_as<double>(desc);
  argmax_as<int64_t>(desc);
}

}  // namespace tenfuse::cpu
