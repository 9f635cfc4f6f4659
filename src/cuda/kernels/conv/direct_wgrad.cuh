#pragma once

// The gradient of a direct convolution's filters. A thread sums over its strips in registers, for
// `kRowsAtOnce` rows of taps, and each row of the grid leaves one partial result. `kGradWidth`
// channels of the gradient come in one load.

#include "conv/strips.cuh"

constexpr int kParts = kRowTaps / kRowsAtOnce;
constexpr int kPartTerms = kTerms / kParts;
constexpr int kSums = kWidth * kPartTerms;

// Adds up the slots in order, a round of each thread's sums at a time. `partial` is the first
// term of the part, for the first of all outputs.
__forceinline__ void write_totals(const Strips& strips, int block, const Sum* sums, Sum* partial) {
  constexpr int kRound = 128 / sizeof(Sum);
  __shared__ Sum shared[kRound][kBlockThreads + 1];
  const int lanes = strips.lanes.value;
#pragma unroll
  for (int first = 0; first < kSums; first += kRound) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRound; ++i) {
      if (first + i < kSums) shared[i][threadIdx.x] = sums[first + i];
    }
    __syncthreads();
    const int i = threadIdx.x % kRound;
#pragma unroll 1
    for (int lane = threadIdx.x / kRound; lane < lanes; lane += kBlockThreads / kRound) {
      const int output = (block * lanes + lane) * kWidth + (first + i) / kPartTerms;
      if (first + i >= kSums || output >= strips.outputs) break;
      Sum total = 0;
      for (int slot = 0; slot < strips.slots; ++slot) total += shared[i][slot * lanes + lane];
      partial[int64(output) * kTerms + (first + i) % kPartTerms] = total;
    }
  }
}

extern "C" __global__ __launch_bounds__(
    kBlockThreads, kSums * sizeof(Sum) <= 160
                       ? 2
                       : 1) void conv_direct_wgrad(const __grid_constant__ Windows windows,
                                                   const __grid_constant__ Strips strips,
                                                   const __grid_constant__ StridedArray grad,
                                                   Sum* partials) {
  const int block = blockIdx.x / kParts, part = blockIdx.x % kParts;
  const Lane lane(strips, block);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  Sum sums[kSums] = {};
#pragma unroll 1
  for (int index = blockIdx.y * strips.slots + lane.slot; lane.exists && index < strips.count;
       index += gridDim.y * strips.slots) {
    const Strip strip(windows, strips, index);
    const char* first = grad.data + strip.offset(grad.strides, lane);
    Channels<kWidth, kGradWidth> grads[kWindows];
#pragma unroll
    for (int window = 0; window < kWindows; ++window) {
      if (strip.has(window)) grads[window].load(first + window * grad.strides[2], grad.strides[3]);
    }
#pragma unroll
    for (int row = 0; row < kRowsAtOnce; ++row) {
      const TapRow inputs(windows, strips, lane, strip, part * kRowsAtOnce + row);
#pragma unroll
      for (int window = 0; window < kWindows; ++window) {
#pragma unroll
        for (int i = 0; i < kSums / kRowsAtOnce; ++i) {
          const int output = i % kWidth, term = i / kWidth;
          Sum& sum = sums[output * kPartTerms + row * kColumnTaps * kChannels + term];
          const Sum input = inputs.at(window, term / kChannels, term % kChannels, output);
          // A zero gradient past the edge would still make a NaN of an infinite input.
          if (strip.has(window)) sum = fma(input, grads[window][output], sum);
        }
      }
    }
  }
  write_totals(strips, block, sums,
               partials + int64(blockIdx.y) * strips.outputs * kTerms + part * kPartTerms);
}
