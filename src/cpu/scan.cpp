#include <algorithm>
#include <array>
#include <functional>

#include "cpu/grid.hpp"
#include "cpu/lines.hpp"
#include "cpu/operations.hpp"
#include "cpu/thread_pool.hpp"

namespace tenfuse::cpu {
namespace {

/// Lines that lie side by side are walked together, so many at a time.
constexpr int64_t kLinesAcross = 512;
/// Of the others, enough are walked together to hide an addition's latency.
constexpr int64_t kLinesAlong = 4;
constexpr int64_t kScanTaskElements = 16384;

// Each line is combined from its first element to its last, in a `Total`: a double, or an unsigned
// integer, which wraps.

template <class T, class Total, class Combine>
void scan_across(const Matrix& input, const Matrix& output, Extent extent) {
  std::array<Total, kLinesAcross> totals;
  for (int64_t line = 0; line < extent.rows; ++line)
    totals[line] = output.row<T>(0)[line] = input.row<T>(0)[line];
  for (int64_t step = 1; step < extent.columns; ++step) {
    const T* values = input.at(0, step).row<T>(0);
    T* results = output.at(0, step).row<T>(0);
    for (int64_t line = 0; line < extent.rows; ++line) {
      totals[line] = Combine()(totals[line], Total{values[line]});
      results[line] = static_cast<T>(totals[line]);
    }
  }
}

template <class T, class Total, class Combine, int64_t Lines>
void scan_along(Matrix input, Matrix output, int64_t length) {
  std::array<Total, Lines> totals;
  for (int64_t line = 0; line < Lines; ++line)
    totals[line] = *output.row<T>(line) = *input.row<T>(line);
  for (int64_t step = 1; step < length; ++step) {
#pragma GCC unroll 4
    for (int64_t line = 0; line < Lines; ++line) {
      totals[line] = Combine()(totals[line], Total{*input.at(0, step).row<T>(line)});
      *output.at(0, step).row<T>(line) = static_cast<T>(totals[line]);
    }
  }
}

template <class T, class Total, class Combine>
void scan_lines(const ScanDesc& desc) {
  const Shape& shape = desc.input.shape;
  const Planes planes = planes_of_lines(shape);
  const Extent whole = planes.extent(shape);
  const bool across = whole.rows >= 8 && planes.matrix(desc.input, 0).has_dense_columns() &&
                      planes.matrix(desc.output, 0).has_dense_columns();
  const int64_t lines =
      across ? kLinesAcross : round_up(ceil_div(kScanTaskElements, whole.columns), kLinesAlong);
  const Grid grid(planes.count(shape), whole, {lines, whole.columns});
  const auto cycles = static_cast<double>(shape.numel());
  parallel_for(grid.size(), workers_for(cycles, grid.size()), [&](int64_t index, int /*worker*/) {
    const auto [plane, region] = grid[index];
    const Matrix input = planes.matrix(desc.input, plane).at(region);
    const Matrix output = planes.matrix(desc.output, plane).at(region);
    if (across) return scan_across<T, Total, Combine>(input, output, region.extent);
    int64_t line = 0;
    for (; line + kLinesAlong <= region.extent.rows; line += kLinesAlong)
      scan_along<T, Total, Combine, kLinesAlong>(input.at(line, 0), output.at(line, 0), shape[1]);
    for (; line < region.extent.rows; ++line)
      scan_along<T, Total, Combine, 1>(input.at(line, 0), output.at(line, 0), shape[1]);
  });
}

template <class T, class Total>
void scan_as(const ScanDesc& desc) {
  if (desc.product) return scan_lines<T, Total, std::multiplies<>>(desc);
  scan_lines<T, Total, std::plus<>>(desc);
}

}  // namespace

void scan(const ScanDesc& desc) {
  if (desc.input.dtype == DType::Float32) return scan_as<float, double>(desc);
  if (desc.input.dtype == DType::Float64) return scan_as<double, double>(desc);
  if (desc.input.dtype == DType::Int32) return scan_as<uint32_t, uint32_t>(desc);
  scan_as<uint64_t, uint64_t>(desc);
}

}  // namespace tenfuse::cpu
