#include <algorithm>
#include <array>
#include <cstring>

#include "core/fail.hpp"
#include "cpu/grid.hpp"
#include "cpu/kernels/kernels.hpp"
#include "cpu/operations.hpp"
#include "cpu/planes.hpp"
#include "cpu/thread_pool.hpp"

namespace tenfuse::cpu {
namespace {

/// A plane for each outer index, and a row for each index along the middle axis.
constexpr Planes kPlanes = {.row_axis = 1, .column_axis = 2};
constexpr int64_t kIndexTaskElements = 16384;

/// It takes values, since a reference would keep the caller's out of registers.
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const char* op, int64_t index, int64_t extent) {
  fail<IndexOutOfRange>(op, "index ", index, " is outside an axis of size ", extent);
}

/// One plane of indices into an axis of `extent`.
struct Indices {
  const char* op;
  Matrix matrix;
  int64_t extent;

  int64_t at(int64_t row, int64_t column) const {
    const Matrix element = matrix.at(row, column);
    const int64_t index =
        matrix.dtype == DType::Int64 ? *element.row<int64_t>(0) : *element.row<int32_t>(0);
    if (static_cast<uint64_t>(index) >= static_cast<uint64_t>(extent)) refuse(op, index, extent);
    return index;
  }
  /// Whether whole rows move, and are long enough for a vector loop.
  bool moves_rows(int64_t columns) const { return matrix.column_step == 0 && columns >= 8; }
};

// The matrices are copies, so that the compiler knows that no store changes them.
template <class T>
void select_elements(Matrix input, Indices indices, Matrix output, Extent extent) {
  const auto move = [&](int64_t row, int64_t column) {
    std::memcpy(output.at(row, column).data, input.at(indices.at(row, column), column).data,
                sizeof(T));
  };
  if (extent.columns == 1) {
    for (int64_t row = 0; row < extent.rows; ++row) move(row, 0);
    return;
  }
  for (int64_t row = 0; row < extent.rows; ++row) {
    for (int64_t column = 0; column < extent.columns; ++column) move(row, column);
  }
}

void select(const Matrix& input, const Indices& indices, const Matrix& output, Extent extent) {
  if (indices.moves_rows(extent.columns)) {
    for (int64_t row = 0; row < extent.rows; ++row) {
      copy_block(input.at(indices.at(row, 0), 0), output.at(row, 0), {1, extent.columns});
    }
    return;
  }
  const int64_t size = itemsize(input.dtype);
  if (size == 8) return select_elements<uint64_t>(input, indices, output, extent);
  if (size == 4) return select_elements<uint32_t>(input, indices, output, extent);
  if (size == 2) return select_elements<uint16_t>(input, indices, output, extent);
  select_elements<uint8_t>(input, indices, output, extent);
}

/// `T` is unsigned for integers, which wrap.
template <class T>
void add_as(Matrix target, Indices indices, Matrix source, Extent extent) {
  if (extent.columns == 1) {
    for (int64_t row = 0; row < extent.rows; ++row)
      *target.row<T>(indices.at(row, 0)) += *source.row<T>(row);
    return;
  }
  const bool by_rows =
      indices.moves_rows(extent.columns) && target.has_dense_rows() && source.has_dense_rows();
  const int64_t whole = by_rows ? extent.columns / kChunk * kChunk : 0;
  const ElementwiseKernel add = binary_kernel(BinaryOp::Add, target.dtype);
  for (int64_t row = 0; row < extent.rows; ++row) {
    if (whole > 0) {
      const Matrix sum = target.at(indices.at(row, 0), 0), term = source.at(row, 0);
      add(sum, {&sum, &term}, {1, whole});
    }
    for (int64_t column = whole; column < extent.columns; ++column) {
      *target.at(indices.at(row, column), column).row<T>(0) += *source.at(row, column).row<T>(0);
    }
  }
}

void add(const Matrix& target, const Indices& indices, const Matrix& source, Extent extent) {
  if (target.dtype == DType::Float32) return add_as<float>(target, indices, source, extent);
  if (target.dtype == DType::Float64) return add_as<double>(target, indices, source, extent);
  if (target.dtype == DType::Int32) return add_as<uint32_t>(target, indices, source, extent);
  add_as<uint64_t>(target, indices, source, extent);
}

/// Runs `move(indexed, indices, dense, extent)` over cells of the view that has the indices' shape.
template <class Move>
void for_each_cell(const char* op, const View& indexed, const View& indices, const View& dense,
                   Extent cell, const Move& move) {
  // An empty axis has no memory, and no index is inside it.
  if (indexed.shape[1] == 0) Indices{op, kPlanes.matrix(indices, 0), 0}.at(0, 0);
  const Extent whole = kPlanes.extent(dense.shape);
  const int64_t planes = dense.shape[0];
  const int64_t batch = ceil_div(kIndexTaskElements / 4, whole.rows * whole.columns);
  const Grid grid(ceil_div(planes, batch), whole, cell);
  const double cycles = static_cast<double>(dense.shape.numel()) * (dense.shape[2] < 8 ? 4 : 0.4);
  const auto plane_step = [](const View& view) { return view.strides[0] * itemsize(view.dtype); };
  parallel_for(grid.size(), workers_for(cycles, grid.size()), [&](int64_t index, int /*worker*/) {
    const auto [group, region] = grid[index];
    const int64_t first = group * batch;
    Matrix whole_axis = kPlanes.matrix(indexed, first).at(0, region.column);
    Indices places{op, kPlanes.matrix(indices, first).at(region), indexed.shape[1]};
    Matrix values = kPlanes.matrix(dense, first).at(region);
    const std::array steps = {plane_step(indexed), plane_step(indices), plane_step(dense)};
    const int64_t count = std::min(batch, planes - first);
    if (whole.rows * whole.columns == 1 && count > 1) {
      // With one element in each, the planes are the columns of one.
      whole_axis.column_step = steps[0];
      places.matrix.column_step = steps[1];
      values.column_step = steps[2];
      return move(whole_axis, places, values, {1, count});
    }
    for (int64_t plane = 0; plane < count; ++plane) {
      move(whole_axis, places, values, region.extent);
      whole_axis.data += steps[0];
      places.matrix.data += steps[1];
      values.data += steps[2];
    }
  });
}

}  // namespace

void index_select(const IndexSelectDesc& desc) {
  const Extent cell = {ceil_div(kIndexTaskElements, desc.output.shape[2]), kIndexTaskElements};
  for_each_cell(desc.op, desc.input, desc.indices, desc.output, cell, select);
}

void index_add(const IndexAddDesc& desc) {
  // Two rows may have one index, so threads share out only the columns.
  const int64_t columns = round_up(ceil_div(desc.source.shape[2], 16), 128);
  for_each_cell(desc.op, desc.target, desc.indices, desc.source, {desc.source.shape[1], columns},
                add);
}

}  // namespace tenfuse::cpu
