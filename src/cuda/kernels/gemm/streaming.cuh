#pragma once

// The kernel for few rows, and for quantized weights. Each warp streams 16 rows of the weight, as
// the MMA's A, so they are unpacked in registers and few rows waste little. Where a step has
// several chunks of K, other warps take the same rows' other chunks, and the sums are added in
// order.
//
// The host first includes streaming_sm80.cuh or streaming_sm90.cuh. Either defines `Shared`,
// `RowMap` and the main loop, `stream`, which leaves the sums in the first.

// For a pair of GEMMs: the first's B, which has the strides of the second's, and its result.
struct FirstOfPair {
  const char* b;
  Matrix output;
};

__forceinline__ int weight_bytes(uint32 k) {
  return kSame<Format, Dense> ? k * sizeof(Element) : k / Format::kSize * Format::kBytes;
}

__forceinline__ Lines lines_of_b(const Gemm& gemm, const Tile& tile, const char* data) {
  // The strides of blocks count bytes.
  constexpr int64 kUnit = kSame<Format, Dense> ? sizeof(Element) : 1;
  const int64 stride = gemm.b().matrix.row_stride * kUnit;
  return {data + tile.batch_offset(gemm.b()) * kUnit + tile.column * stride +
              weight_bytes(tile.k_begin(gemm)),
          stride, int(min(gemm.n - tile.column, int64(Tiling::kColumns))),
          weight_bytes(tile.k_count(gemm))};
}

__forceinline__ Array<float, kRun> run_of_sums(const Shared& shared, int row, int line) {
  const auto of_chunk = [&](int chunk) {
    return bit_cast<Array<float, kRun>>(
        *reinterpret_cast<const uint4*>(&shared.sums[chunk][row][line]));
  };
  Array<float, kRun> sums = of_chunk(0);
#pragma unroll
  for (int chunk = 1; chunk < kChunks; ++chunk) {
    const Array<float, kRun> more = of_chunk(chunk);
#pragma unroll
    for (int j = 0; j < kRun; ++j) sums[j] += more[j];
  }
  return sums;
}

// The second GEMM's epilogue then reads it back.
__forceinline__ void store_first_of_pair(const Gemm& gemm, const Tile& tile, const Matrix& output,
                                         const Shared& shared) {
  constexpr int kRuns = Tiling::kColumns / kRun;
#pragma unroll 1
  for (int row = threadIdx.x / kRuns; row < Tiling::kRows; row += kThreads / kRuns) {
    const int run = threadIdx.x % kRuns;
    const Array<float, kRun> sums = run_of_sums(shared, row, run * kRun);
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      const int64 column = tile.column + run * kRun + j;
      if (tile.row + row < gemm.m && column < gemm.n) {
        reinterpret_cast<Element*>(output.data)[output.offset(tile.row + row, column)] =
            narrow<Element>(sums[j]);
      }
    }
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(kThreads, Tiling::kResidentBlocks)
    gemm_streaming(const __grid_constant__ Gemm gemm,
                   const __grid_constant__ Program::Scalars scalars,
                   const __grid_constant__ FirstOfPair first, const __grid_constant__ RowMap rows) {
  static_assert(sizeof(Shared) <= Tiling::kSharedBytes);
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);

  if (batch_of_block() >= gemm.batch_count) return;
  if constexpr (Problem::kGroupsM) {
    wait_for_earlier_kernels();
    zero_rows_of_no_group(gemm, kThreads);
    if (blockIdx.x >= BlockWalk::count_tiles(gemm)) return;
  }
  const Tile tile = tile_of_block(gemm);
  Weights b;
#pragma unroll
  for (int i = 0; i < kMatrices; ++i) {
    b[i] = lines_of_b(gemm, tile, i + 1 < kMatrices ? first.b : gemm.b().matrix.data);
  }
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (tile.is_skipped(gemm)) return;

  stream(gemm, tile, rows, b, shared);
  if constexpr (kMatrices == 2) store_first_of_pair(gemm, tile, first.output, shared);
  const auto sums = [&](int row, int column) {
    return run_of_sums(shared, row, kLines - Tiling::kColumns + column);
  };
  BlockEpilogue(gemm, scalars, tile).run(sums, memory);
}
