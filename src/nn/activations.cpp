#include "tenfuse/nn/activations.hpp"

#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse::nn {

Tensor Activate::forward(const Tensor& x) const { return activate(activation_, x); }

}  // namespace tenfuse::nn
