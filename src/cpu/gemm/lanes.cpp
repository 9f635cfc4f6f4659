#include "cpu/gemm/lanes.hpp"

#include <cstring>

#include "cpu/grid.hpp"
#include "cpu/interpreter.hpp"
#include "cpu/thread_pool.hpp"

namespace tenfuse::cpu {
namespace {

constexpr int64_t kGemmsPerTask = 128;

/// Each buffer has a row for each element of a small matrix, and a column for each GEMM.
struct Buffers {
  Matrix a_row, b, terms, sums;

  static int64_t rows(const Problem& problem) { return problem.k + (problem.k + 2) * problem.n; }

  Buffers(const Problem& problem, std::byte* memory)
      : a_row(Matrix::dense(memory, compute_type(problem.dtype), kGemmsPerTask)),
        b(a_row.at(problem.k, 0)),
        terms(b.at(problem.k * problem.n, 0)),
        sums(terms.at(problem.n, 0)) {}
};

void multiply_row(const Problem& problem, const Buffers& buffers, int64_t gemms) {
  const DType type = buffers.sums.dtype;
  const ElementwiseKernel multiply = binary_kernel(BinaryOp::Multiply, type);
  const ElementwiseKernel add = binary_kernel(BinaryOp::Add, type);
  const Extent extent = {problem.n, round_up(gemms, kChunk)};
  std::memset(buffers.sums.data, 0, problem.n * buffers.sums.row_step);
  for (int64_t inner = 0; inner < problem.k; ++inner) {
    Matrix a = buffers.a_row.at(inner, 0);
    a.row_step = 0;
    const Matrix b = buffers.b.at(inner * problem.n, 0);
    multiply(buffers.terms, {&a, &b}, extent);
    add(buffers.sums, {&buffers.sums, &buffers.terms}, extent);
  }
}

}  // namespace

void multiply_in_lanes(const GemmDesc& desc, const Method& method) {
  const Problem& problem = method.problem;
  // A plane is one row of each GEMM along the last batch axis.
  const int64_t rank = desc.a.shape.size();
  const Planes planes = {.row_axis = rank - 1, .column_axis = rank - 3};
  const BoundProgram bound(desc, planes);
  const int64_t length = desc.a.shape[-3];
  const Grid grid(problem.batch / length, {1, length}, {1, kGemmsPerTask});
  const int workers = workers_for(cycles_of(method), grid.size());
  const Scratch scratch(
      workers, Buffers::rows(problem) * kGemmsPerTask * itemsize(compute_type(problem.dtype)));

  parallel_for(grid.size(), workers, [&](int64_t index, int worker) {
    const Grid::Task task = grid[index];
    const int64_t gemms = task.region.extent.columns;
    const Buffers buffers(problem, scratch[worker]);
    for (int64_t inner = 0; inner < problem.k; ++inner) {
      copy_block(planes.matrix(desc.b, task.plane * problem.k + inner).at(task.region),
                 buffers.b.at(inner * problem.n, 0), {problem.n, gemms});
    }
    for (int64_t row = 0; row < problem.m; ++row) {
      const int64_t plane = task.plane * problem.m + row;
      copy_block(planes.matrix(desc.a, plane).at(task.region), buffers.a_row, {problem.k, gemms});
      multiply_row(problem, buffers, gemms);
      Interpreter(bound, plane).run({0, task.region.column, {problem.n, gemms}}, buffers.sums);
    }
  });
}

}  // namespace tenfuse::cpu
