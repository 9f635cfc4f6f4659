#pragma once

// The forward and backward steps of `rms_norm` and `layer_norm` over the last axis, for a host
// framework that keeps its own tape. The tensors share a dtype; `weight` and `bias` may be
// undefined.

#include "tenfuse/tensor.hpp"

namespace tenfuse::steps {

struct NormForward {
  Tensor output;
  /// [rows, 3], in the `compute_type` of `x`.
  Tensor statistics;
};

struct NormWanted {
  bool x = true;
  bool weight = true;
  bool bias = true;
};

struct NormGradients {
  Tensor x;
  Tensor weight;
  Tensor bias;
};

TENFUSE_API NormForward rms_norm_forward(const Tensor& x, const Tensor& weight, double eps);
TENFUSE_API NormGradients rms_norm_backward(const Tensor& grad, const Tensor& x,
                                            const Tensor& weight, const Tensor& statistics,
                                            NormWanted wanted);

TENFUSE_API NormForward layer_norm_forward(const Tensor& x, const Tensor& weight,
                                           const Tensor& bias, double eps);
TENFUSE_API NormGradients layer_norm_backward(const Tensor& grad, const Tensor& x,
                                              const Tensor& weight, const Tensor& statistics,
                                              NormWanted wanted);

}  // namespace tenfuse::steps
