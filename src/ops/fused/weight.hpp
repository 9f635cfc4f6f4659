#pragma once

#include "ops/core/check.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {

/// A layer's [N, K] weight as the right factor of `x`. Its error gives the sizes as the caller has
/// them, not transposed.
inline Tensor weight_as_factor(const char* op, const char* name, const Tensor& x,
                               const Tensor& weight) {
  check_defined(op, {x, weight});
  if (x.ndim() == 0) fail<ShapeMismatch>(op, "the input is []; it needs at least one axis");
  if (weight.ndim() < 2 || weight.shape()[-1] != x.shape()[-1]) {
    fail<ShapeMismatch>(op, "the input is ", x.shape(), ", ", name, " is ", weight.shape(), "; ",
                        name, " must be [out_features, ", x.shape()[-1], "]");
  }
  return matrix_transpose(weight);
}

}  // namespace tenfuse
