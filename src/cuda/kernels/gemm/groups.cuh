#pragma once

// The tiles of a grouped GEMM (GroupedGemmDesc). The ends may be an earlier kernel's result.

#include "gemm/problem.cuh"

// Where M is grouped, the tiles are numbered group after group, from each group's first row.
template <int kRows, int kColumns>
class GroupWalk {
 public:
  static __forceinline__ uint32 tiles_of(const Gemm& gemm, const Span& rows) {
    return ceil_div<uint32>(rows.end - rows.begin, kRows) * ceil_div<uint32>(gemm.n, kColumns);
  }

  // By a whole warp.
  static __forceinline__ uint32 count_tiles(const Gemm& gemm) {
    uint32 count = 0;
    for (int group = lane_id(); group < int(gemm.batch_count); group += kWarpSize) {
      count += tiles_of(gemm, gemm.group(group));
    }
#pragma unroll
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2) count += __shfl_xor_sync(~0u, count, lanes);
    return warp_uniform(count);
  }

  // `index` never falls from one call to the next, and is less than `count_tiles`.
  template <class Integer>
  __forceinline__ TileAt<Integer> locate(const Gemm& gemm, uint32 index, uint32 band) {
    Span rows = gemm.group(group_);
#pragma unroll 1
    while (index - first_ >= tiles_of(gemm, rows)) {
      first_ += tiles_of(gemm, rows);
      rows = gemm.group(++group_);
    }
    TileAt<Integer> tile =
        locate_tile<Integer, kRows, kColumns>(gemm, rows.end - rows.begin, 0, index - first_, band);
    tile.row += rows.begin;
    tile.batch[0] = group_;
    tile.group = rows;
    return tile;
  }

 private:
  int group_ = 0;
  uint32 first_ = 0;
};

// By the first `threads` of each block.
__forceinline__ void zero_rows_of_no_group(const Gemm& gemm, int threads) {
  const int first = gemm.group(gemm.batch_count - 1).end;
#pragma unroll 1
  for (int64 row = first + blockIdx.x; row < gemm.m; row += gridDim.x) {
#pragma unroll 1
    for (int64 column = threadIdx.x; column < gemm.n; column += threads) {
      static_for<Program::kOutputs>([&]<int kO>(Index<kO>) {
        const Matrix& output = gemm.output(kO).matrix;
        reinterpret_cast<Program::Output<kO>*>(output.data)[output.offset(row, column)] = {};
      });
    }
  }
}
