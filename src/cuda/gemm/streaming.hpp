#pragma once

// The streaming kernels' shapes and costs (gemm/streaming.cuh).

#include <vector>

#include "cuda/gemm/tiling.hpp"
#include "cuda/runtime/hardware.hpp"

namespace tenfuse::cuda {

/// The part of K that one warp takes of a stage. With no more in it, K is summed in order.
inline constexpr int kStreamingChunk = 256;

double bytes_per_weight(const GemmProblem& problem);

/// None, if `kernel` cannot run the problem.
std::vector<Tiling> streaming_tilings(GemmKernel kernel, const GemmProblem& problem,
                                      const Hardware& hardware);

int64_t streaming_shared_bytes(const GemmProblem& problem, const Tiling& tiling);

/// The time of the busiest multiprocessor, if device memory were no limit.
double streaming_clocks(const GemmProblem& problem, const Tiling& tiling, double steps,
                        const Hardware& hardware);

/// The kernel's `struct FirstOfPair`.
struct StreamingArguments {
  const void* first_b = nullptr;
  void* first_output = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

StreamingArguments streaming_arguments(const GemmDesc* first_of_pair);

}  // namespace tenfuse::cuda
