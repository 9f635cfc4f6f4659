#pragma once

// How a warp of the streaming kernel multiplies a chunk of its 16 lines by the tile's rows of A.

#include "gemm/streaming_panels.cuh"

using RowPanel = DensePanel<Tiling::kRows>;
using RowChunk = RowPanel::Chunk;

struct WarpMmaCore {
  Sums sums = {};

  __forceinline__ void multiply(const auto& weights, const RowChunk& rows) {
    uint32 first = rows.address(lane_id() % 8 % Tiling::kRows, lane_id() / 8 * 8);
    ptx::pin(first);
#pragma unroll
    for (int k = 0; k < kChunk; k += 64) {
      const OperandFragment<64> a = weights.template operand<64>(k);
#pragma unroll
      for (int step = 0; step < Sums::kSize / 2; ++step) {
        const int half = step / (Sums::kSize / 4), i = step % (Sums::kSize / 4) * 4;
        const auto b = ptx::ldmatrix<false>(RowChunk::moved(first, 2 * i, k + 32 * half));
        Array<float, 4> four = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
        ptx::mma<Element>(four, a.slices[2 * half], b[0], b[1]);
        ptx::mma<Element>(four, a.slices[2 * half + 1], b[2], b[3]);
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i + j] = four[j];
      }
    }
  }

  __forceinline__ const Sums& finish() const { return sums; }
};

// For float32, which the tensor cores would round. A quad's lanes take turns along K.
struct FmaCore {
  PerRow<float> shares[Tiling::kRows] = {};

  __forceinline__ void multiply(const auto& weights, const RowChunk& rows) {
#pragma unroll
    for (int k = 0; k < kChunk; k += 8) {
      const PerRow<float2> pairs = {weights.pair(0, k), weights.pair(1, k)};
#pragma unroll
      for (int i = 0; i < 2 * Tiling::kRows; ++i) {
        const float2 x = rows.at<float2>(i / 2, k + column_of_pair(0));
        float& share = shares[i / 2][i % 2];
        share = fmaf(pairs[i % 2].y, x.y, fmaf(pairs[i % 2].x, x.x, share));
      }
    }
  }

  __forceinline__ Sums finish() const {
    Sums sums = {};
#pragma unroll
    for (int i = 0; i < 2 * Tiling::kRows; ++i) {
      const int row = i / 2;
      const float sum = reduce_quad(shares[row][i % 2], [](float a, float b) { return a + b; });
      if (row % 8 / 2 == lane_id() % 4) sums[row / 8 * 4 + i % 2 * 2 + row % 2] = sum;
    }
    return sums;
  }
};

using StreamingCore = Conditional<kIsHalf<Element>, WarpMmaCore, FmaCore>;
