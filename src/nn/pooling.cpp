#include "tenfuse/nn/pooling.hpp"

#include "tenfuse/ops/manipulation.hpp"

namespace tenfuse::nn {

Tensor MaxPool2d::forward(const Tensor& x) const { return max_pool2d(x, kernel_size_, options_); }
Tensor AvgPool2d::forward(const Tensor& x) const { return avg_pool2d(x, kernel_size_, options_); }

Tensor AdaptiveAvgPool2d::forward(const Tensor& x) const {
  return adaptive_avg_pool2d(x, output_size_);
}

Tensor Flatten::forward(const Tensor& x) const { return flatten(x, start_axis_, end_axis_); }

}  // namespace tenfuse::nn
