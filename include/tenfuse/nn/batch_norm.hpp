#pragma once

#include <optional>

#include "tenfuse/nn/module.hpp"
#include "tenfuse/ops/activation.hpp"

namespace tenfuse::nn {

/// PyTorch's arguments of BatchNorm1d and BatchNorm2d.
struct BatchNormLayerOptions {
  double eps = 1e-5;
  /// With nothing, the running statistics are the mean over all batches so far.
  std::optional<double> momentum = 0.1;
  /// Whether there is a weight and a bias.
  bool affine = true;
  /// Without them, the batch's statistics serve in eval mode too.
  bool track_running_stats = true;
  DType dtype = DType::Float32;
  Device device{};
};

/// `batch_norm` with its parameters and running statistics: what BatchNorm1d and BatchNorm2d share.
class TENFUSE_API BatchNorm : public Module {
 public:
  Tensor forward(const Tensor& x) const override;
  /// `activation(forward(x) + skip)` in the same kernel.
  Tensor forward(const Tensor& x, const ActivationFunction& activation,
                 const Tensor& skip = {}) const;
  std::optional<Tensor> forward_fused(const Tensor& x, Activation activation) const override;

  /// Each is [num_features], or undefined.
  const Tensor& weight() const { return weight_; }
  const Tensor& bias() const { return bias_; }
  const Tensor& running_mean() const { return running_mean_; }
  const Tensor& running_var() const { return running_var_; }
  double eps() const { return options_.eps; }

 protected:
  BatchNorm(int axes, int64_t num_features, const BatchNormLayerOptions& options);

 private:
  int axes_;
  BatchNormLayerOptions options_;
  Tensor weight_;
  Tensor bias_;
  Tensor running_mean_;
  Tensor running_var_;
  Tensor num_batches_tracked_;
};

/// For [N, C] or [N, C, L].
class TENFUSE_API BatchNorm1d : public BatchNorm {
 public:
  explicit BatchNorm1d(int64_t num_features, const BatchNormLayerOptions& options = {})
      : BatchNorm(1, num_features, options) {}
};

/// For [N, C, H, W].
class TENFUSE_API BatchNorm2d : public BatchNorm {
 public:
  explicit BatchNorm2d(int64_t num_features, const BatchNormLayerOptions& options = {})
      : BatchNorm(2, num_features, options) {}
};

}  // namespace tenfuse::nn
