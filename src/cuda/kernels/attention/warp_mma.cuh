#pragma once

// A warp's two kinds of GEMM on tiles in shared memory: by `mma.sync` in half precision, and by FMA
// in float32, which the tensor cores would round.

#include "common/fragment.cuh"
#include "common/tile.cuh"

// Adds to 16 columns from `column`, whose operand `b` holds.
template <class T, int kColumns>
__forceinline__ void mma_16_columns(Fragment<float, kColumns>& sums, int column,
                                    const Array<uint32, 4>& a, const Array<uint32, 4>& b) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int i = column / 2 + 4 * half;
    Array<float, 4> four = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    ptx::mma<T>(four, a, b[2 * half], b[2 * half + 1]);
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[i + j] = four[j];
  }
}

// `sums = a[16 rows from first_row] @ bᵀ`, over `kDepth` columns of both.
template <int kDepth, class T, int kRows, int kColumns, int kExtent>
__forceinline__ void mma_transposed(Fragment<float, kColumns>& sums,
                                    const SwizzledTile<T, kRows, kExtent>& a, int first_row,
                                    const SwizzledTile<T, kColumns, kExtent>& b) {
  const int lane = lane_id();
  sums = {};
  if constexpr (kIsHalf<T>) {
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      const auto rows = ptx::ldmatrix<false>(a.address(first_row + lane % 16, k + lane / 16 * 8));
      const uint32 first = b.address(lane % 8 + lane / 16 * 8, k + lane / 8 % 2 * 8);
#pragma unroll
      for (int n = 0; n < kColumns; n += 16) {
        mma_16_columns<T>(sums, n, rows, ptx::ldmatrix<false>(first + n * b.kLineBytes));
      }
    }
  } else {
    using Four = Array<float, 4>;
#pragma unroll 2
    for (int k = 0; k < kDepth; k += 4) {
      const auto four = [k](const auto& tile, int line, int further) {
        const char* address = tile.bytes + tile.offset(line, k) + further * tile.kLineBytes;
        return bit_cast<Four>(*reinterpret_cast<const uint4*>(address));
      };
      const int row = first_row + row_of_pair(0);
      const PerRow<Four> rows = {four(a, row, 0), four(a, row, 8)};
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        const Four column = four(b, column_of_pair(0) + i % 2, i / 4 * 8);
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i] = fmaf(rows[sums.row(i)][j], column[j], sums[i]);
      }
    }
  }
}

// `sums += a @ b`
template <class T, int kDepth, int kColumns>
__forceinline__ void mma(Fragment<float, kColumns>& sums, const OperandFragment<kDepth>& a,
                         const SwizzledTile<T, kDepth, kColumns>& b) {
#pragma unroll
  for (int k = 0; k < kDepth; k += 16) {
#pragma unroll
    for (int n = 0; n < kColumns; n += 16) {
      const uint32 first = b.address(lane_id() % 16, n + lane_id() / 16 * 8);
      mma_16_columns<T>(sums, n, a.slices[k / 16], ptx::ldmatrix<true>(first + k * b.kLineBytes));
    }
  }
}

// Each lane of a quad in turn hands the others its columns of `a`.
template <int kDepth, int kColumns>
__forceinline__ void mma(Fragment<float, kColumns>& sums, const Fragment<float, kDepth>& a,
                         const SwizzledTile<float, kDepth, kColumns>& b) {
#pragma unroll 1
  for (int owner = 0; owner < 4; ++owner) {
#pragma unroll
    for (int i = 0; i < kDepth / 2; ++i) {
      if (a.row(i) != 0) continue;
      const int source = lane_id() / 4 * 4 + owner;
      const PerRow<float> weights = {__shfl_sync(~0u, a[i], source),
                                     __shfl_sync(~0u, a[i + 2], source)};
#pragma unroll
      for (int j = 0; j < kColumns / 2; j += 4) {
        const int within = b.offset(2 * owner + i % 2, column_of_pair(0) + 2 * j % b.kStripExtent);
        const float2 pair = *reinterpret_cast<const float2*>(
            b.bytes + within + 2 * j / b.kStripExtent * b.kStripBytes + i / 4 * 8 * b.kLineBytes);
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          sums[j + e] = fmaf(weights[e / 2], e % 2 == 0 ? pair.x : pair.y, sums[j + e]);
        }
      }
    }
  }
}
