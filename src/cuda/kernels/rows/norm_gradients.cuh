#pragma once

// All of a norm's gradients in one pass. A block goes down some rows, and a thread holds the same
// pack of each, so the sums for the weight and the bias stay in its registers.
//
// The source defines the element type `T`, `kWidth`, `kBlock` (threads), `kCentered`, `kAdds`,
// `kOfWeight` and `kOfBias`.

#include "common/grid.cuh"
#include "common/pack.cuh"
#include "common/reducers.cuh"
#include "common/teams.cuh"
#include "common/warp.cuh"
#include "rows/norm_arguments.cuh"

using Real = Compute<T>;
using Packed = Pack<T, kWidth>;
using Values = Packed::Values;

// A norm with a mean holds more, and would spill within the 64 registers of 1024 threads.
constexpr int kResidentBlocks = kCentered || kOfBias ? 1 : 1024 / kBlock;
constexpr int kWarps = kBlock / kWarpSize;
// For each row in flight: the sum of `g * u`, and if centered that of `g`.
constexpr int kSumsPerRow = kCentered ? 2 : 1;
using RowSums = Several<SumOf<Real>, kNormRows * kSumsPerRow>;

__forceinline__ char* pack_of(const DenseRows& view, int64 row, int column) {
  return view.data + row * view.stride + column * sizeof(T);
}

// A thread's pack of one row.
struct Row {
  Packed grad;
  Packed input;
  Packed addend;
  Real origin = 0;
  Real scale;
  Real rest = 0;

  __forceinline__ void load(const NormGradientArguments& arguments, int64 row, int column) {
    grad = load_pack<T, kWidth>(pack_of(arguments.grad, row, column));
    input = load_pack<T, kWidth>(pack_of(arguments.input, row, column));
    if constexpr (kAdds) addend = load_pack<T, kWidth>(pack_of(arguments.addend, row, column));
    const char* statistics = pack_of(arguments.statistics, row, 0);
    scale = load_pack<Real>(statistics + sizeof(Real))[0];
    if constexpr (kCentered) {
      origin = load_pack<Real>(statistics)[0];
      rest = load_pack<Real>(statistics + 2 * sizeof(Real))[0];
    }
  }

  // Across the barrier the compiler would keep the values that it has widened, in twice the
  // registers. Mixing in a zero that it cannot see makes it widen them again.
  __forceinline__ void forget_widened(uint32 zero) {
    const auto mixed = [&](uint4 word) {
      return uint4{word.x ^ zero, word.y ^ zero, word.z ^ zero, word.w ^ zero};
    };
    grad.word = mixed(grad.word);
    input.word = mixed(input.word);
  }

  __forceinline__ Real normalized(int i) const {
    return (kCentered ? input[i] - origin - rest : input[i]) * scale;
  }
};

// Gives every thread the block's total. Successive calls alternate `side`, so one barrier serves.
__forceinline__ RowSums::Value sum_over_block(RowSums::Value sums, int side) {
  __shared__ RowSums::Value of_warps[2][kWarps];
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    sums = RowSums::combine(sums, shuffle_xor(sums, distance));
  if (lane_id() == 0) of_warps[side][threadIdx.x / kWarpSize] = sums;
  __syncthreads();
  sums = of_warps[side][0];
#pragma unroll 8
  for (int warp = 1; warp < kWarps; ++warp) sums = RowSums::combine(sums, of_warps[side][warp]);
  return sums;
}

__forceinline__ void store_sums(const DenseRows& view, int column, const Values& sums) {
  constexpr int kPiece = 16 / sizeof(Real);
  char* address = view.data + blockIdx.x * view.stride + column * sizeof(Real);
#pragma unroll
  for (int first = 0; first < kWidth; first += kPiece) {
    Array<Real, kPiece> piece;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) piece[i] = sums[first + i];
    store_pack<Real, kPiece>(address + first * sizeof(Real), piece);
  }
}

extern "C" __global__ __launch_bounds__(kBlock, kResidentBlocks) void norm_gradients(
    const __grid_constant__ NormGradientArguments arguments) {
  // A thread past the end of the row reads its first pack, and takes part in the barriers.
  const bool has_pack = int(threadIdx.x) * kWidth < arguments.extent;
  const int column = has_pack ? threadIdx.x * kWidth : 0;
  const int64 first = int64(blockIdx.x) * arguments.rows_per_block;
  const int count = min(int64(arguments.rows_per_block), arguments.rows - first);
  const Real share = 1 / Real(arguments.extent);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  Values ones;
#pragma unroll
  for (Real& each : ones.items) each = 1;
  const Packed weight = arguments.weight == nullptr
                            ? Packed::of(ones)
                            : load_pack<T, kWidth>(arguments.weight + column * sizeof(T));
  Values d_weight = {}, d_bias = {};
#pragma unroll 1
  for (int done = 0; done < count; done += kNormRows) {
    Row rows[kNormRows];
#pragma unroll
    for (int r = 0; r < kNormRows; ++r)
      rows[r].load(arguments, first + min(done + r, count - 1), column);

    RowSums::Value sums = RowSums::identity();
#pragma unroll
    for (int r = 0; r < kNormRows; ++r) {
      if (!has_pack || done + r >= count) continue;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const Real grad = rows[r].grad[i], u = rows[r].normalized(i);
        sums[r * kSumsPerRow] = fma(grad * weight[i], u, sums[r * kSumsPerRow]);
        if constexpr (kCentered) sums[2 * r + 1] = fma(grad, weight[i], sums[2 * r + 1]);
        if constexpr (kOfWeight) d_weight[i] = fma(grad, u, d_weight[i]);
        if constexpr (kOfBias) d_bias[i] += grad;
      }
    }
    sums = sum_over_block(sums, done / kNormRows % 2);

#pragma unroll
    for (int r = 0; r < kNormRows; ++r) {
      if (!has_pack || done + r >= count) continue;
      Row& row = rows[r];
      if constexpr (kIsHalf<T>) row.forget_widened(arguments.rows == 0);
      const Real slope = sums[r * kSumsPerRow] * share;
      const Real offset = kCentered ? sums[r * kSumsPerRow + kCentered] * share : 0;
      Values result;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const Real own = fma(-row.normalized(i), slope, fma(row.grad[i], weight[i], -offset));
        result[i] = kAdds ? fma(own, row.scale, row.addend[i]) : own * row.scale;
      }
      store_pack<T, kWidth>(pack_of(arguments.result, first + done + r, column), result);
    }
  }
  if (kOfWeight && has_pack) store_sums(arguments.d_weight, column, d_weight);
  if (kOfBias && has_pack) store_sums(arguments.d_bias, column, d_bias);
}
