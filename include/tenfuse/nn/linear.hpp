#pragma once

#include "tenfuse/nn/module.hpp"
#include "tenfuse/ops/activation.hpp"
#include "tenfuse/ops/random.hpp"

namespace tenfuse::nn {

struct LinearOptions {
  bool bias = true;
  /// Runs in the GEMM's kernel.
  ActivationFunction activation{};
  DType dtype = DType::Float32;
  Device device{};
};

/// `activation(x @ weightᵀ + bias)`. Parameters start uniform within ±1/sqrt(in_features).
///
/// An `x` of a narrower floating dtype makes the layer compute in that dtype, from rounded copies
/// of its parameters, which stay the master weights.
class TENFUSE_API Linear : public Module {
 public:
  Linear(int64_t in_features, int64_t out_features, const LinearOptions& options = {},
         const Generator& generator = default_generator());

  Tensor forward(const Tensor& x) const override;
  /// The layer with another activation than its own.
  Tensor forward(const Tensor& x, const ActivationFunction& activation) const;
  std::optional<Tensor> forward_fused(const Tensor& x, Activation activation) const override;

  /// [out_features, in_features].
  const Tensor& weight() const { return weight_; }
  /// [out_features], or undefined.
  const Tensor& bias() const { return bias_; }
  const ActivationFunction& activation() const { return activation_; }

 private:
  Tensor weight_;
  Tensor bias_;
  ActivationFunction activation_;
};

}  // namespace tenfuse::nn
