#pragma once

#include <functional>
#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// A tensor of the `count` numbers that `next` returns: the state of an optimizer or a generator,
/// which moves on at each step. Under `capture`, `next` is called before each replay instead of
/// now, and refills the same tensor.
Tensor step_values(Device device, DType dtype, int64_t count,
                   std::function<std::vector<Scalar>()> next);

}  // namespace tenfuse
