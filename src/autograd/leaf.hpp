#pragma once

#include "tenfuse/tensor.hpp"

namespace tenfuse::autograd {

/// Whether `x` is a leaf that is or was trained, or that a module holds.
bool must_stay_a_leaf(const Tensor& x);

/// Makes every handle to `target` refer to what `source` is, which is a new leaf. It stays a
/// parameter or a module's state if it was one.
void replace_leaf(const Tensor& target, const Tensor& source);

}  // namespace tenfuse::autograd
