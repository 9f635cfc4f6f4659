#pragma once

// The kernel for any dtype: outer products in registers, on the ordinary arithmetic units.

#include "gemm/pipeline.cuh"

// A warp's lanes form 4 rows and 8 columns, and each owns blocks of 4 by 4 elements.
class RegisterCore {
  static constexpr int kBlocksDown = WarpTile::kRows / 16;
  static constexpr int kBlocksAcross = WarpTile::kColumns / 32;

 public:
  using PanelA = Panel<Tiling::kRows, false, Tiling::kPaddingA>;
  using PanelB = Panel<Tiling::kColumns, false, Tiling::kPaddingB>;
  static constexpr int kSlices = Tiling::kDepth;

  struct Fragments {
    Run<Element> a[kBlocksDown];
    Run<Element> b[kBlocksAcross];
  };

  __forceinline__ void load(Stage<RegisterCore>& stage, int k, Fragments& fragments) const {
#pragma unroll
    for (int i = 0; i < kBlocksDown; ++i) {
      fragments.a[i] = run_at(stage.a.at({row_, 0}, {16 * i, k}));
    }
#pragma unroll
    for (int j = 0; j < kBlocksAcross; ++j) {
      fragments.b[j] = run_at(stage.b.at({column_, 0}, {32 * j, k}));
    }
  }

  // Rows run left and right in turn, so that each multiplication shares an operand with the one
  // before, which the register reuse cache then serves.
  __forceinline__ void multiply(const Fragments& fragments) {
    constexpr int kColumns = 4 * kBlocksAcross;
#pragma unroll
    for (int row = 0; row < 4 * kBlocksDown; ++row) {
#pragma unroll
      for (int step = 0; step < kColumns; ++step) {
        const int column = row % 2 == 0 ? step : kColumns - 1 - step;
        Accumulator& sum = sums_[row][column];
        sum = multiply_add(fragments.a[row / 4][row % 4], fragments.b[column / 4][column % 4], sum);
      }
    }
  }

  // One at a time: a wider store would tie the accumulators to registers in the same banks as the
  // fragments that they meet, and the main loop would stall on them.
  __forceinline__ void store(AccumulatorTile& tile) const {
#pragma unroll
    for (int i = 0; i < 4 * kBlocksDown; ++i) {
      volatile Accumulator* row = &tile.rows[row_ + i / 4 * 16 + i % 4][column_];
#pragma unroll
      for (int j = 0; j < 4 * kBlocksAcross; ++j) row[j / 4 * 32 + j % 4] = sums_[i][j];
    }
  }

 private:
  static __forceinline__ const Run<Element>& run_at(const Element* first) {
    return *reinterpret_cast<const Run<Element>*>(first);
  }

  static __forceinline__ float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
  static __forceinline__ double multiply_add(double a, double b, double c) { return fma(a, b, c); }
  static __forceinline__ int multiply_add(int a, int b, int c) { return uint32(a) * b + c; }
  static __forceinline__ int64 multiply_add(int64 a, int64 b, int64 c) { return uint64(a) * b + c; }

  // Shared memory serves a 16-byte load in half the time when lanes 1 or 2 apart share an address.
  const WarpTile warp_{};
  const int row_ = warp_.row + 4 * (warp_.lane % 2 + warp_.lane / 16 * 2);
  const int column_ = warp_.column + 4 * (warp_.lane / 2 % 8);
  Accumulator sums_[4 * kBlocksDown][4 * kBlocksAcross] = {};
};

extern "C" __global__ void __launch_bounds__(kThreads, Tiling::kResidentBlocks)
    gemm_register_tiled(const __grid_constant__ Gemm gemm,
                        const __grid_constant__ Program::Scalars scalars,
                        const __grid_constant__ Windows windows) {
  compute_tile<RegisterCore>(gemm, scalars, windows);
}
