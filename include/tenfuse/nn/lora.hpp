#pragma once

#include <optional>

#include "tenfuse/nn/linear.hpp"

namespace tenfuse::nn {

/// A Linear with a trained update of low rank: its weight acts as
/// `weight + alpha / rank * lora_B @ lora_A`. The update is added in the epilogue of the layer's
/// own GEMM, before its activation. The keys are "weight", "bias", "lora_A" and "lora_B".
class TENFUSE_API LoRALinear : public Module {
 public:
  /// Shares the parameters of `base`, and freezes them. `alpha` defaults to `rank`. `lora_B` starts
  /// as zeros, so the layer starts as `base`. The factors are at least float32.
  LoRALinear(const Linear& base, int64_t rank, std::optional<double> alpha = {},
             const Generator& generator = default_generator());

  Tensor forward(const Tensor& x) const override;
  std::optional<Tensor> forward_fused(const Tensor& x, Activation activation) const override;
  /// A new Linear that has the update in its weight. This layer stays as it is.
  Linear merge() const;

  /// [rank, in_features].
  const Tensor& lora_a() const { return lora_a_; }
  /// [out_features, rank].
  const Tensor& lora_b() const { return lora_b_; }

 private:
  Tensor apply(const Tensor& x, const ActivationFunction& activation) const;

  Linear base_;
  Tensor lora_a_;
  Tensor lora_b_;
  double scaling_ = 1;
};

}  // namespace tenfuse::nn
