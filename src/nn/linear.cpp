#include "tenfuse/nn/linear.hpp"

#include <typeinfo>

#include "core/tensor_lock.hpp"
#include "nn/parameters.hpp"
#include "ops/core/check.hpp"
#include "tenfuse/ops/matmul.hpp"

namespace tenfuse::nn {

Linear::Linear(int64_t in_features, int64_t out_features, const LinearOptions& options,
               const Generator& generator)
    : activation_(options.activation) {
  if (in_features < 0 || out_features < 0) {
    fail<InvalidArgument>("Linear", "the sizes are ", in_features, " and ", out_features,
                          "; they must be 0 or more");
  }
  const auto draw = [&](const Shape& shape) {
    return uniform_parameter("Linear", shape, in_features, options.dtype, options.device,
                             generator);
  };
  weight_ = register_parameter("weight", draw({out_features, in_features}));
  if (options.bias) bias_ = register_parameter("bias", draw({out_features}));
}

Tensor Linear::forward(const Tensor& x) const { return forward(x, activation_); }

Tensor Linear::forward(const Tensor& x, const ActivationFunction& activation) const {
  const UsingTensors in_use;
  check_defined("Linear", {x});
  return linear(x, narrowed(weight_, x), narrowed(bias_, x), activation);
}

std::optional<Tensor> Linear::forward_fused(const Tensor& x, Activation activation) const {
  if (typeid(*this) != typeid(Linear) || activation_ != Activation::None) return std::nullopt;
  return forward(x, activation);
}

}  // namespace tenfuse::nn
