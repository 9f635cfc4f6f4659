#include "cpu/kernels/norm.hpp"

#include <algorithm>

#include "cpu/grid.hpp"
#include "cpu/operations.hpp"
#include "cpu/planes.hpp"
#include "cpu/scratch.hpp"
#include "cpu/thread_pool.hpp"

namespace tenfuse::cpu {
namespace {

constexpr int64_t kNormTaskElements = 16384;

/// A view of one axis is one row.
Matrix matrix_of(const View& view) {
  if (view.storage == nullptr) return {};
  const int64_t last = view.shape.size() - 1;
  return Planes{last == 0 ? Planes::kNoAxis : 0, last}.matrix(view, 0);
}

bool is_strided(const Matrix& matrix) { return matrix.data != nullptr && !matrix.has_dense_rows(); }

/// Points `matrix` at a copy in `buffer`, if it is strided.
void make_dense(Matrix& matrix, Extent extent, std::byte* buffer) {
  if (!is_strided(matrix)) return;
  const Matrix copy = Matrix::dense(buffer, matrix.dtype, extent.columns);
  copy_block(matrix, copy, extent);
  matrix = copy;
}

void run(NormKernel kernel, NormRows all) {
  const auto [rows, columns] = all.extent;
  const int64_t row_bytes = columns * itemsize(all.input.dtype);
  const Scratch vectors(is_strided(all.weight) || is_strided(all.bias) ? 2 : 0, row_bytes);
  make_dense(all.weight, {1, columns}, vectors[0]);
  make_dense(all.bias, {1, columns}, vectors[1]);

  const int64_t task_rows = std::min(rows, ceil_div(kNormTaskElements, columns));
  const Grid grid(1, all.extent, {task_rows, columns});
  const double row_cycles = 0.25 * static_cast<double>(row_bytes) + 100;
  const int workers = workers_for(row_cycles * static_cast<double>(rows), grid.size());
  const Scratch grads(is_strided(all.grad) ? workers : 0, task_rows * row_bytes);
  const Scratch inputs(is_strided(all.input) ? workers : 0, task_rows * row_bytes);
  parallel_for(grid.size(), workers, [&](int64_t index, int worker) {
    const Region region = grid[index].region;
    NormRows some = all;
    some.extent = region.extent;
    for (Matrix* matrix : {&some.grad, &some.input, &some.statistics, &some.result}) {
      *matrix = matrix->at(region);
    }
    make_dense(some.grad, some.extent, grads[worker]);
    make_dense(some.input, some.extent, inputs[worker]);
    kernel(some);
  });
}

}  // namespace

void norm(const NormDesc& desc) {
  run(norm_kernel(desc.input.dtype, false), {.input = matrix_of(desc.input),
                                             .weight = matrix_of(desc.weight),
                                             .bias = matrix_of(desc.bias),
                                             .statistics = matrix_of(desc.statistics),
                                             .result = matrix_of(desc.output),
                                             .extent = {desc.input.shape[0], desc.input.shape[1]},
                                             .eps = desc.eps,
                                             .centered = desc.centered});
}

void norm_backward(const NormBackwardDesc& desc) {
  run(norm_kernel(desc.input.dtype, true), {.grad = matrix_of(desc.grad),
                                            .input = matrix_of(desc.input),
                                            .weight = matrix_of(desc.weight),
                                            .statistics = matrix_of(desc.statistics),
                                            .result = matrix_of(desc.result),
                                            .extent = {desc.input.shape[0], desc.input.shape[1]},
                                            .centered = desc.centered});
}

}  // namespace tenfuse::cpu
