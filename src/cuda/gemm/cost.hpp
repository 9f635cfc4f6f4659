#pragma once

#include "cuda/gemm/tiling.hpp"
#include "cuda/runtime/hardware.hpp"

namespace tenfuse::cuda {

struct GemmCost {
  double seconds = 0;
  /// Whether device memory takes longer than the multiprocessors.
  bool is_memory_bound = false;
};

/// A model of the time that `config` takes, good for ranking configurations of one problem.
GemmCost estimate_cost(const GemmProblem& problem, const GemmConfig& config,
                       const Hardware& hardware);

inline double real(int64_t count) { return static_cast<double>(count); }

/// A smooth maximum: two units that are both nearly busy get in each other's way.
double overlapped(double a, double b);

/// The time to write out a quantized B.
double dequantize_seconds(const GemmProblem& problem, const Hardware& hardware);

}  // namespace tenfuse::cuda
