#pragma once

#include <optional>
#include <string>

#include "cuda/gemm/tiling.hpp"
#include "cuda/runtime/context.hpp"

namespace tenfuse::cuda {

/// One kernel of a GEMM, before it is compiled.
struct GemmSource {
  /// None stores the accumulators as they are.
  std::optional<Program> program{};
  GemmProblem problem{};
  Tiling tiling{};

  /// The batch axes of its parameters: at least two, so that most problems share a kernel.
  int batch_axes() const { return std::max(problem.batch_axes, 2); }
  KernelKey key() const;
  std::string text() const;
};

/// The kernel that multiplies: all of `problem`, or its splits of K.
GemmSource gemm_source(const Program& program, const GemmProblem& problem,
                       const GemmConfig& config);
/// The kernel that ends a split.
GemmSource reduce_splits_source(const Program& program, const GemmProblem& problem);
/// The text of `gemm_peak`, which repeats `kernel`'s instruction on `dtype`.
std::string peak_source(GemmKernel kernel, DType dtype);

}  // namespace tenfuse::cuda
