#pragma once

// The choice of a kernel: pure functions of the problem and the hardware.

#include <string_view>
#include <vector>

#include "cuda/gemm/tiling.hpp"
#include "cuda/runtime/hardware.hpp"

namespace tenfuse::cuda {

/// Which kernel families may be chosen.
struct GemmRules {
  GemmPreference preference{};
  /// The newest one, unless the preference pins another.
  ArchSku ceiling = ArchSku::Sm90a;
};

/// "sm80", "sm89" or "sm90a".
std::string_view target_name(ArchSku arch);

/// The kernel for a large, well laid out GEMM of `dtype`.
GemmKernel fastest_kernel(DType dtype, const Hardware& hardware, const GemmRules& rules);

/// Every configuration that is considered; never none. Throws InvalidArgument, with the reason, if
/// a pinned architecture cannot serve the problem.
std::vector<GemmConfig> gemm_candidates(const GemmProblem& problem, const Hardware& hardware,
                                        const GemmRules& rules);

/// The candidate that the cost model expects to be the fastest.
GemmConfig select_gemm(const GemmProblem& problem, const Hardware& hardware,
                       const GemmRules& rules);

/// The same choice, with its reasons.
KernelChoice explain_gemm(const GemmProblem& problem, const Hardware& hardware,
                          const GemmRules& rules);

}  // namespace tenfuse::cuda
