#pragma once

#include <string>

#include "cuda/lines.hpp"

namespace tenfuse::cuda {

/// The constants of kernels/softmax.cuh.
struct SoftmaxKernel {
  DType dtype = DType::Float32;
  bool backward = false;
  bool log = false;
  int width = 1;
  int slots = 1;

  std::string source() const;
};

void launch_softmax(Context& context, const SoftmaxDesc& desc);
void launch_softmax_backward(Context& context, const SoftmaxBackwardDesc& desc);

}  // namespace tenfuse::cuda
