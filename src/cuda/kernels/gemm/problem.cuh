#pragma once

// What every GEMM kernel knows of its problem. The host (gemm/source.cpp) defines three structs
// ahead of this file: `Program`, `Problem` with the layouts, and `Tiling` with the kernel's shape.

#include "common/grid.cuh"
#include "common/reduced_outputs.cuh"
#include "common/warp.cuh"

using Element = Problem::Element;
using Accumulator = Compute<Element>;

// One matrix of each batch entry.
struct Matrix {
  char* data;
  int64 row_stride;
  int64 column_stride;

  __forceinline__ int64 offset(int64 row, int64 column) const {
    return row * row_stride + column * column_stride;
  }
};

struct Operand {
  Matrix matrix;
  int64 batch_strides[Problem::kBatchAxes];
};

struct Span {
  int begin, end;
};

// The kernels' first parameter, packed by gemm/arguments.cpp.
struct Gemm {
  int64 m, n, k;
  // A split of K is the first batch axis: its entry i covers `k_span` from `i * k_step`.
  int64 k_span, k_step;
  int64 batch_count;
  // See GemmDesc. Each is there if `Problem` says so, and may be an earlier kernel's result.
  const int *live_m, *live_k;
  // See GroupedGemmDesc.
  const int* group_ends;
  int64 batch_sizes[Problem::kBatchAxes];
  // A as [m, k], B as [n, k], the inputs, the outputs. For a reduced output, the partial results: a
  // row for each row of tiles, or a column for each span of columns.
  Operand operands[2 + Program::kInputs + Program::kOutputs];

  __forceinline__ Span group(int index) const {
    const int size = Problem::kGroupsM ? m : k;
    const int begin = index == 0 ? 0 : min(max(group_ends[index - 1], 0), size);
    return {begin, min(max(group_ends[index], begin), size)};
  }

  __forceinline__ const Operand& a() const { return operands[0]; }
  __forceinline__ const Operand& b() const { return operands[1]; }
  __forceinline__ const Operand& input(int slot) const { return operands[2 + slot]; }
  __forceinline__ const Operand& output(int slot) const {
    return operands[2 + Program::kInputs + slot];
  }
};

template <int kSlot>
constexpr Access kInputAccess = Problem::kAccess[kSlot];
template <int kSlot>
constexpr Access kOutputAccess = Problem::kAccess[Program::kInputs + kSlot];

template <int kSlot>
using Fold = FoldOf<Program::WrittenAs<kSlot>>;

// The program's outputs for one element. `inputs` has all but the accumulator.
__forceinline__ Program::Outputs run_epilogue(Program::Inputs inputs,
                                              const Program::Scalars& scalars,
                                              Accumulator accumulator) {
  static_for<Program::kInputs>([&]<int kI>(Index<kI>) {
    if constexpr (kInputAccess<kI> == Access::Accumulator) get<kI>(inputs) = accumulator;
  });
  return Program::run(inputs, scalars.items);
}

// The part of the output that a block, or a warpgroup, works on.
template <class Integer>
struct TileAt {
  Integer row, column;
  Integer batch[Problem::kBatchAxes];
  // Of a grouped GEMM.
  Span group;

  __forceinline__ int64 batch_offset(const Operand& operand) const {
    int64 offset = 0;
#pragma unroll
    for (int axis = 0; axis < Problem::kBatchAxes; ++axis) {
      offset += batch[axis] * operand.batch_strides[axis];
    }
    return offset;
  }

  // A tensor map has one entry along a batch axis that its operand is broadcast over.
  __forceinline__ int map_index(const Operand& operand, int axis) const {
    return operand.batch_strides[axis] == 0 ? 0 : batch[axis];
  }

  template <class T>
  __forceinline__ T* address(const Operand& operand, int64 row, int64 column) const {
    return reinterpret_cast<T*>(operand.matrix.data) + batch_offset(operand) +
           operand.matrix.offset(row, column);
  }

  __forceinline__ Integer k_begin(const Gemm& gemm) const {
    return Problem::kGroupsK ? group.begin : batch[0] * Integer(gemm.k_step);
  }
  __forceinline__ Integer k_count(const Gemm& gemm) const {
    if constexpr (Problem::kGroupsK) return group.end - group.begin;
    if constexpr (Problem::kHasLiveK) return *gemm.live_k;
    return min(Integer(gemm.k_span), Integer(gemm.k) - k_begin(gemm));
  }
  __forceinline__ int64 row_end(const Gemm& gemm) const {
    return Problem::kGroupsM ? group.end : gemm.m;
  }
  __forceinline__ bool is_skipped(const Gemm& gemm) const {
    return Problem::kHasLiveM && row >= *gemm.live_m;
  }
};

// A band of this many tiles makes those in flight at once a square, whose operands the L2 holds.
constexpr uint32 square_band(int rows) { return rows < 128 ? 16 : 2048 / rows; }

// Tiles run down a `band` of rows of tiles before they move right.
template <class Integer, int kRows, int kColumns>
__forceinline__ TileAt<Integer> locate_tile(const Gemm& gemm, int64 rows, Integer batch,
                                            uint32 index, uint32 band = square_band(kRows)) {
  using Unsigned = Conditional<sizeof(Integer) == 8, uint64, uint32>;
  const uint32 down = ceil_div<Unsigned>(rows, kRows);
  const uint32 across = ceil_div<Unsigned>(gemm.n, kColumns);
  const uint32 band_tiles = min(band, down) * across;
  const uint32 top = index / band_tiles * band;
  const uint32 height = min(band, down - top);
  const uint32 within = index % band_tiles;

  TileAt<Integer> tile;
  tile.row = Integer(top + within % height) * kRows;
  tile.column = Integer(within / height) * kColumns;
  Unsigned rest = batch;
#pragma unroll
  for (int axis = Problem::kBatchAxes - 1; axis > 0; --axis) {
    tile.batch[axis] = rest % Unsigned(gemm.batch_sizes[axis]);
    rest /= Unsigned(gemm.batch_sizes[axis]);
  }
  tile.batch[0] = rest;
  if constexpr (Problem::kGroupsK) tile.group = gemm.group(batch);
  return tile;
}

// One element of an input. Past an edge, it is the nearest one, so that loads need no branch.
template <int kSlot, class Tile>
__forceinline__ auto read_input(const Gemm& gemm, const Tile& tile, int64 row, int64 column) {
  using T = Program::Input<kSlot>;
  const Operand& operand = gemm.input(kSlot);
  row = kInputAccess<kSlot> == Access::Row ? 0 : min(row, gemm.m - 1);
  column = kInputAccess<kSlot> == Access::Column ? 0 : min(column, gemm.n - 1);
  if constexpr (kSame<T, Position>) {
    return Position{tile.batch_offset(operand) + operand.matrix.offset(row, column)};
  } else {
    return *tile.template address<T>(operand, row, column);
  }
}

// One element of an output, unless it is past an edge.
template <int kSlot, class Tile, class Value>
__forceinline__ void write_output(const Gemm& gemm, const Tile& tile, int64 row, int64 column,
                                  Value value) {
  using T = Program::Output<kSlot>;
  if (row < tile.row_end(gemm) && column < gemm.n) {
    *tile.template address<T>(gemm.output(kSlot), row, column) = narrow<T>(value);
  }
}

// One column of an output, reduced over the `kRows` rows of a tile.
template <int kSlot, int kRows, class Tile, class Value>
__forceinline__ void write_partial_sum(const Gemm& gemm, const Tile& tile, int column, Value sum) {
  if (tile.row < gemm.m && tile.column + column < gemm.n) {
    *tile.template address<Value>(gemm.output(kSlot), tile.row / kRows, tile.column + column) = sum;
  }
}

// One row of an output, reduced over the span of `kSpan` columns that holds `column`.
template <int kSlot, int kSpan, class Tile, class Value>
__forceinline__ void write_partial_of_row(const Gemm& gemm, const Tile& tile, int row, int column,
                                          Value value) {
  if (tile.row + row < gemm.m && tile.column + column < gemm.n) {
    *tile.template address<Value>(gemm.output(kSlot), tile.row + row,
                                  (tile.column + column) / kSpan) = value;
  }
}

// Two neighbours in memory, which move as one word.
template <class T>
struct Pair {
  using Bits = Conditional<
      sizeof(T) == 1, uint16,
      Conditional<sizeof(T) == 2, uint32, Conditional<sizeof(T) == 4, uint2, ulonglong2>>>;
  Bits bits;

  static __forceinline__ Pair of(Compute<T> first, Compute<T> second) {
    if constexpr (kIsHalf<T> || kIsFloat8<T>) {
      return {Bits(narrow_pair<T>(first, second))};
    } else {
      return {bit_cast<Bits>(Array<T, 2>{narrow<T>(first), narrow<T>(second)})};
    }
  }

  __forceinline__ Compute<T> operator[](int index) const {
    if constexpr (kIsHalf<T>) {
      const float2 both = widen_pair<T>(bits);
      return index == 0 ? both.x : both.y;
    } else {
      return widen(bit_cast<Array<T, 2>>(bits)[index]);
    }
  }
};
