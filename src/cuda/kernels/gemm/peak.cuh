#pragma once

// A GEMM kernel's multiplying instruction on `Element`, over and over, with no global memory
// traffic. gemm/peak.cpp counts the work of a round.

#include "common/ptx.cuh"

using Accumulator = Compute<Element>;

#if defined(TENFUSE_PEAK_OF_gemm_sm90)

#include "sm90/ptx.cuh"

__forceinline__ Accumulator multiply(int rounds) {
  // 128 rows of 128 bytes, which serve as A and as B.
  __shared__ __align__(1024) uint32 panel[4096];
  for (int i = threadIdx.x; i < 4096; i += blockDim.x) panel[i] = 0;
  ptx::fence_proxy_async();
  __syncthreads();
  const uint64 descriptor = ptx::matrix_descriptor<128>(ptx::shared_address(panel));
  Array<Accumulator, 64> sums = {};
  for (int round = 0; round < rounds; ++round) {
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::wgmma<Element, false, false>(sums, descriptor, descriptor, true);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
  }
  ptx::pin(sums[0]);
  return sums[0];
}

#elif defined(TENFUSE_PEAK_OF_gemm_sm80)

template <class T = Element>
__forceinline__ Accumulator multiply(int rounds) {
  Array<Compute<T>, 4> sums[8] = {};
  const uint32 x = threadIdx.x;
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (uint32 i = 0; i < 8; ++i) {
      if constexpr (kSame<T, double>) {
        ptx::mma(sums[i], {double(x), double(x)}, i + 1);
      } else {
        ptx::mma<T>(sums[i], {x, x, x, x}, x + i, x);
      }
    }
  }
  Accumulator total = 0;
  for (const auto& each : sums) total += each[0];
  return total;
}

#else

__forceinline__ Accumulator multiply(int rounds) {
  Accumulator sums[16];
  for (int i = 0; i < 16; ++i) sums[i] = threadIdx.x + i;
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (int i = 0; i < 128; ++i) sums[i % 16] = sums[i % 16] * sums[i % 16] + 1;
  }
  Accumulator total = 0;
  for (const Accumulator each : sums) total += each;
  return total;
}

#endif

extern "C" __global__ void __launch_bounds__(256, 2) gemm_peak(int rounds, Accumulator* sink) {
  sink[blockIdx.x * blockDim.x + threadIdx.x] = multiply(rounds);
}
