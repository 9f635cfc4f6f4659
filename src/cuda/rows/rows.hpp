#pragma once

#include <string>

#include "cuda/rows/lines.hpp"

namespace tenfuse::cuda {

enum class RowOp : uint8_t { Softmax, LogSoftmax, LayerNorm, RmsNorm };

/// The constants of kernels/rows/softmax.cuh and kernels/rows/norm.cuh.
struct RowKernel {
  RowOp op = RowOp::Softmax;
  DType dtype = DType::Float32;
  bool backward = false;
  int width = 1;
  int slots = 1;

  std::string source() const;
};

void launch_softmax(Context& context, const SoftmaxDesc& desc);
void launch_softmax_backward(Context& context, const SoftmaxBackwardDesc& desc);
void launch_norm(Context& context, const NormDesc& desc);
void launch_norm_backward(Context& context, const NormBackwardDesc& desc);

}  // namespace tenfuse::cuda
