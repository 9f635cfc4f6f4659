#pragma once

// The layers that bring images down to features. They have no parameters.

#include "tenfuse/nn/module.hpp"
#include "tenfuse/ops/pooling.hpp"

namespace tenfuse::nn {

/// `max_pool2d` as a layer.
class TENFUSE_API MaxPool2d : public Module {
 public:
  explicit MaxPool2d(const PerAxis& kernel_size, const MaxPoolOptions& options = {})
      : kernel_size_(kernel_size), options_(options) {}
  Tensor forward(const Tensor& x) const override;

 private:
  PerAxis kernel_size_;
  MaxPoolOptions options_;
};

/// `avg_pool2d` as a layer.
class TENFUSE_API AvgPool2d : public Module {
 public:
  explicit AvgPool2d(const PerAxis& kernel_size, const AvgPoolOptions& options = {})
      : kernel_size_(kernel_size), options_(options) {}
  Tensor forward(const Tensor& x) const override;

 private:
  PerAxis kernel_size_;
  AvgPoolOptions options_;
};

/// `adaptive_avg_pool2d` as a layer.
class TENFUSE_API AdaptiveAvgPool2d : public Module {
 public:
  explicit AdaptiveAvgPool2d(const PerAxis& output_size) : output_size_(output_size) {}
  Tensor forward(const Tensor& x) const override;

 private:
  PerAxis output_size_;
};

/// `flatten` as a layer, which by default keeps the batch axis.
class TENFUSE_API Flatten : public Module {
 public:
  explicit Flatten(int64_t start_axis = 1, int64_t end_axis = -1)
      : start_axis_(start_axis), end_axis_(end_axis) {}
  Tensor forward(const Tensor& x) const override;

 private:
  int64_t start_axis_;
  int64_t end_axis_;
};

}  // namespace tenfuse::nn
