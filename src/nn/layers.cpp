#include <cmath>
#include <typeinfo>

#include "ops/check.hpp"
#include "tenfuse/nn.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/matmul.hpp"

namespace tenfuse::nn {
namespace {

Tensor uniform_parameter(const Shape& shape, int64_t fan_in, const LinearOptions& options,
                         const Generator& generator) {
  const double bound = fan_in > 0 ? 1 / std::sqrt(static_cast<double>(fan_in)) : 0;
  const Tensor unit =
      rand(shape, {.dtype = compute_type(options.dtype), .device = options.device}, generator);
  return ((unit - 0.5) * (2 * bound)).astype(options.dtype).set_requires_grad();
}

template <class... Types>
bool is_exactly(const Module& layer) {
  return ((typeid(layer) == typeid(Types)) || ...);
}

/// The activation that `next` applies, if it can run in the kernel of `layer`. A subclass of either
/// may have another `forward`, and is left alone.
std::optional<Activation> fusable_activation(const Module& layer, const Module& next) {
  if (!is_exactly<Linear>(layer) || !is_exactly<Activate, ReLU, GELU, SiLU, Sigmoid, Tanh>(next) ||
      static_cast<const Linear&>(layer).activation() != Activation::None) {
    return std::nullopt;
  }
  return static_cast<const Activate&>(next).activation();
}

}  // namespace

Linear::Linear(int64_t in_features, int64_t out_features, const LinearOptions& options,
               const Generator& generator)
    : activation_(options.activation) {
  if (in_features < 0 || out_features < 0) {
    fail<InvalidArgument>("Linear", "the sizes are ", in_features, " and ", out_features,
                          "; they must be 0 or more");
  }
  if (!is_floating(options.dtype)) {
    fail<DTypeMismatch>("Linear", "the dtype is ", options.dtype, "; it must be a floating one");
  }
  weight_ = uniform_parameter({out_features, in_features}, in_features, options, generator);
  if (options.bias) bias_ = uniform_parameter({out_features}, in_features, options, generator);
}

Tensor Linear::forward(const Tensor& x) const { return forward(x, activation_); }

Tensor Linear::forward(const Tensor& x, Activation activation) const {
  check_defined("Linear", {x});
  const bool narrower = is_floating(x.dtype()) && itemsize(x.dtype()) < itemsize(weight_.dtype());
  const DType dtype = narrower ? x.dtype() : weight_.dtype();
  return linear(x, weight_.astype(dtype), bias_.defined() ? bias_.astype(dtype) : bias_,
                activation);
}

NamedTensors Linear::named_parameters() const {
  NamedTensors named = {{"weight", weight_}};
  if (bias_.defined()) named.emplace_back("bias", bias_);
  return named;
}

Tensor Activate::forward(const Tensor& x) const { return activate(activation_, x); }

void Sequential::append(std::shared_ptr<Module> layer) {
  if (layer == nullptr || layer.get() == this) {
    fail<InvalidArgument>("Sequential", "a layer must be neither null nor the Sequential itself");
  }
  layers_.push_back(std::move(layer));
}

Tensor Sequential::forward(const Tensor& x) const {
  Tensor y = x;
  for (size_t i = 0; i < layers_.size(); ++i) {
    const Module& layer = *layers_[i];
    const std::optional<Activation> fused =
        i + 1 < layers_.size() ? fusable_activation(layer, *layers_[i + 1]) : std::nullopt;
    y = fused ? static_cast<const Linear&>(layer).forward(y, *fused) : layer.forward(y);
    if (fused) ++i;
  }
  return y;
}

NamedTensors Sequential::named_parameters() const {
  NamedTensors named;
  for (size_t i = 0; i < layers_.size(); ++i) {
    for (const auto& [key, parameter] : layers_[i]->named_parameters()) {
      named.emplace_back(concat(i, '.', key), parameter);
    }
  }
  return named;
}

}  // namespace tenfuse::nn
