#pragma once

// The steps of `grouped_linear` and `moe`, for a host framework that keeps its own tape, as in
// `layer_steps.hpp`. `inputs` are the public function's tensors, in order, and `wanted` and the
// gradients follow them. Forward gives the result, and then what backward takes as `kept`. With
// nothing kept, backward computes it again.

#include <span>
#include <vector>

#include "tenfuse/ops/activation.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse::steps {

TENFUSE_API std::vector<Tensor> grouped_linear_forward(std::span<const Tensor> inputs,
                                                       const ActivationFunction& activation);
TENFUSE_API std::vector<Tensor> grouped_linear_backward(const Tensor& grad,
                                                        std::span<const Tensor> inputs,
                                                        std::span<const Tensor> kept,
                                                        const ActivationFunction& activation,
                                                        const std::vector<bool>& wanted);

/// The weights have the dtype of `x`.
TENFUSE_API std::vector<Tensor> moe_forward(std::span<const Tensor> inputs,
                                            const ActivationFunction& activation);
TENFUSE_API std::vector<Tensor> moe_backward(const Tensor& grad, std::span<const Tensor> inputs,
                                             std::span<const Tensor> kept,
                                             const ActivationFunction& activation,
                                             const std::vector<bool>& wanted);

}  // namespace tenfuse::steps
