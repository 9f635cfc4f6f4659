#pragma once

#include <string>

#include "cuda/runtime/context.hpp"
#include "tenfuse/norm_gradients_descriptor.hpp"

namespace tenfuse::cuda {

/// The constants of kernels/rows/norm_gradients.cuh.
struct NormGradientsKernel {
  DType dtype = DType::Float32;
  int threads = 32;
  bool centered = false;
  bool adds = false;
  bool of_weight = false;
  bool of_bias = false;

  std::string source() const;
};

/// Whether the rows are aligned packs, enough for a warp and no more than a block holds.
bool supports_norm_gradients(const NormGradientsDesc& desc);
void launch_norm_gradients(Context& context, const NormGradientsDesc& desc);

}  // namespace tenfuse::cuda
