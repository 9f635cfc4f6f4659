#include "tenfuse/nn/lora.hpp"

#include <cmath>
#include <typeinfo>

#include "core/tensor_lock.hpp"
#include "nn/parameters.hpp"
#include "ops/core/check.hpp"
#include "ops/core/quantized.hpp"
#include "tenfuse/autograd.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/matmul.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::nn {

LoRALinear::LoRALinear(const Linear& base, int64_t rank, std::optional<double> alpha,
                       const Generator& generator)
    : base_(base) {
  if (rank < 1) fail<InvalidArgument>("LoRALinear", "the rank is ", rank, "; it must be 1 or more");
  if (alpha) {
    if (!std::isfinite(*alpha)) fail<InvalidArgument>("LoRALinear", "alpha must be finite");
    scaling_ = *alpha / static_cast<double>(rank);
  }
  const Tensor weight = register_parameter("weight", base.weight());
  register_parameter("bias", base.bias());
  const DType dtype = compute_type(weight.dtype());
  const int64_t inputs = weight.shape()[1];
  lora_a_ = register_parameter("lora_A", uniform_parameter("LoRALinear", {rank, inputs}, inputs,
                                                           dtype, weight.device(), generator));
  lora_b_ =
      register_parameter("lora_B", zeros({weight.shape()[0], rank}, {dtype, weight.device()}));
  base.set_requires_grad(false);
}

Tensor LoRALinear::apply(const Tensor& x, const ActivationFunction& activation) const {
  const UsingTensors in_use;
  check_defined("LoRALinear", {x});
  const Tensor low = gemm(x, matrix_transpose(narrowed(lora_a_, x)), {.alpha = scaling_});
  const Tensor update = linear(low, narrowed(lora_b_, x));
  const Tensor weight = narrowed(base_.weight(), x);
  const Tensor bias = narrowed(base_.bias(), x);
  // A residual's gradient takes no kernel, but it is added after the activation.
  if (activation == Activation::None) return linear(x, weight, bias, activation, update);
  return gemm(x, matrix_transpose(weight),
              {.beta = 1, .c = update, .bias = bias, .activation = activation});
}

Tensor LoRALinear::forward(const Tensor& x) const { return apply(x, base_.activation()); }

std::optional<Tensor> LoRALinear::forward_fused(const Tensor& x, Activation activation) const {
  if (typeid(*this) != typeid(LoRALinear) || base_.activation() != Activation::None) {
    return std::nullopt;
  }
  return apply(x, activation);
}

Linear LoRALinear::merge() const {
  const auto guard = no_grad();
  const Tensor& weight = base_.weight();
  const Tensor& bias = base_.bias();
  const Linear merged(weight.shape()[1], weight.shape()[0],
                      {bias.defined(), base_.activation(), weight.dtype(), weight.device()},
                      Generator(0));
  assign(merged.weight(),
         gemm(lora_b_, lora_a_, {.alpha = scaling_, .residual = dequantized(weight)}));
  if (bias.defined()) assign(merged.bias(), bias);
  return merged;
}

}  // namespace tenfuse::nn
