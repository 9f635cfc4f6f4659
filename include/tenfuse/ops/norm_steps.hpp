#pragma once

// The forward and backward steps of `rms_norm` over the last axis, for a host framework that keeps
// its own tape. `x` and `weight` share a dtype; `weight` may be undefined.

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
};

struct NormGradients {
  Tensor x;
  Tensor weight;
};

TENFUSE_API NormForward rms_norm_forward(const Tensor& x, const Tensor& weight, double eps);
TENFUSE_API NormGradients rms_norm_backward(const Tensor& grad, const Tensor& x,
                                            const Tensor& weight, const Tensor& statistics,
                                            NormWanted wanted);

}  // namespace tenfuse::steps
