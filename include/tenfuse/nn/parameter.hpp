#pragma once

#include "tenfuse/tensor.hpp"

namespace tenfuse::nn {

/// A new leaf on the memory of `values`, whatever computed them, ready for `register_parameter`.
/// Throws DTypeMismatch unless they are floating.
// NOLINTNEXTLINE(readability-identifier-naming): PyTorch's name.
TENFUSE_API Tensor Parameter(const Tensor& values, bool requires_grad = true);

}  // namespace tenfuse::nn
