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
  /// Whether a row must have the same bits whatever M is.
  bool batch_invariant = false;
};

/// "sm80", "sm89" or "sm90a".
std::string_view target_name(ArchSku arch);

/// The kernel for a large, well laid out GEMM of `dtype`.
GemmKernel fastest_kernel(DType dtype, const Hardware& hardware, const GemmRules& rules);

/// Every configuration that is considered; none only for a pair or a quantized B. Throws
/// InvalidArgument, with the reason, if a pinned architecture cannot serve the problem.
std::vector<GemmConfig> gemm_candidates(const GemmProblem& problem, const Hardware& hardware,
                                        const GemmRules& rules);

/// The candidate that the cost model expects to be the fastest.
GemmConfig select_gemm(const GemmProblem& problem, const Hardware& hardware,
                       const GemmRules& rules);

/// For a pair or a quantized B: the same, unless two GEMMs, or dequantizing first, would be faster.
std::optional<GemmConfig> select_streaming(const GemmProblem& problem, const Hardware& hardware,
                                           const GemmRules& rules);

/// The same choice, with its reasons.
KernelChoice explain_gemm(const GemmProblem& problem, const Hardware& hardware,
                          const GemmRules& rules);

}  // namespace tenfuse::cuda
