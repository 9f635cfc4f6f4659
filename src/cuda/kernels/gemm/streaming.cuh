#pragma once

// The kernel for few rows, and for quantized weights. Each warp streams 16 rows of the weight, as
// the MMA's A, so they are unpacked in registers and few rows waste little. Where a stage has
// several chunks of K, other warps take the same rows' other chunks, and the sums are added in
// order. Any further warps only copy.

#include "gemm/streaming_cores.cuh"

// For a pair of GEMMs: the first's B, which has the strides of the second's, and its result.
struct FirstOfPair {
  const char* b;
  Matrix output;
};

union Shared {
  struct {
    RowPanel rows[Tiling::kStages];
    WeightPanel weights[Tiling::kStages];
  };
  // Padded, so that a fragment's stores fall into different banks.
  float sums[kChunks][Tiling::kRows][kLines + 4];
};

__forceinline__ Lines lines_of_a(const Gemm& gemm, const Tile& tile) {
  return {
      reinterpret_cast<const char*>(tile.address<Element>(gemm.a(), tile.row, tile.k_begin(gemm))),
      gemm.a().matrix.row_stride * int64(sizeof(Element)),
      int(min(tile.row_end(gemm) - tile.row, int64(Tiling::kRows))),
      RowPanel::bytes_of(tile.k_count(gemm))};
}

__forceinline__ Lines lines_of_b(const Gemm& gemm, const Tile& tile, const char* data) {
  // The strides of blocks count bytes.
  constexpr int64 kUnit = kSame<Format, Dense> ? sizeof(Element) : 1;
  const int64 stride = gemm.b().matrix.row_stride * kUnit;
  return {data + tile.batch_offset(gemm.b()) * kUnit + tile.column * stride +
              WeightPanel::bytes_of(tile.k_begin(gemm)),
          stride, int(min(gemm.n - tile.column, int64(Tiling::kColumns))),
          WeightPanel::bytes_of(tile.k_count(gemm))};
}

// Leaves the sums in shared memory. A pair's two weights lie alike among 16 bytes.
__forceinline__ void stream(const Lines& a, const Array<Lines, kMatrices>& b, Shared& shared) {
  constexpr int kRowBytes = RowPanel::bytes_of(Tiling::kDepth);
  constexpr int kWeightBytes = WeightPanel::bytes_of(Tiling::kDepth);
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  const int first_line = warp % Tiling::kWarpsAcross * 16;
  const int chunk = Tiling::kWarpsDown == 1 ? 0 : warp / Tiling::kWarpsAcross;
  const bool multiplies = Tiling::kWarpsDown == kChunks || chunk < kChunks;
  const int steps = ceil_div(a.length, kRowBytes);

  const auto load = [&](int step) {
    if (step < steps) {
      const int stage = uint32(step) % Tiling::kStages;
#pragma unroll
      for (int i = 0; i < kMatrices; ++i) {
        shared.weights[stage].copy<Tiling::kColumns>(b[i].after(step * kWeightBytes),
                                                     i * Tiling::kColumns);
      }
      shared.rows[stage].copy<Tiling::kRows>(a.after(step * kRowBytes), 0);
    }
    ptx::cp_async_commit_group();
  };
#pragma unroll 1
  for (int step = 0; step < Tiling::kStages - 1; ++step) load(step);

  StreamingCore core;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    ptx::cp_async_wait_group<Tiling::kStages - 2>();
    publish_stage();
    __syncthreads();
    const auto load_next = [&] { load(step + Tiling::kStages - 1); };
    const int stage = uint32(step) % Tiling::kStages;
    if (multiplies) {
      core.multiply(WeightPanel::Reader(shared.weights[stage], b[0].after(step * kWeightBytes),
                                        first_line, chunk),
                    shared.rows[stage].chunks[chunk], load_next);
    } else {
      load_next();
    }
  }
  __syncthreads();

  if (multiplies) {
    const Sums sums = core.finish();
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) {
      const int row = column_of_pair(0) + Sums::column(i);
      if (Tiling::kRows >= 8 || row < Tiling::kRows)
        shared.sums[chunk][row][first_line + row_of_pair(Sums::row(i))] = sums[i];
    }
  }
  __syncthreads();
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
                   const __grid_constant__ FirstOfPair first) {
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
  Array<Lines, kMatrices> b;
#pragma unroll
  for (int i = 0; i < kMatrices; ++i) {
    b[i] = lines_of_b(gemm, tile, i + 1 < kMatrices ? first.b : gemm.b().matrix.data);
  }
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (tile.is_skipped(gemm)) return;

  stream(lines_of_a(gemm, tile), b, shared);
  if constexpr (kMatrices == 2) store_first_of_pair(gemm, tile, first.output, shared);
  const auto sums = [&](int row, int column) {
    return run_of_sums(shared, row, kLines - Tiling::kColumns + column);
  };
  BlockEpilogue(gemm, scalars, tile).run(sums, memory);
}
