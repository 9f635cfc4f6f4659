#pragma once

// The layers that a transformer has beside Linear.

#include <optional>

#include "tenfuse/nn/module.hpp"
#include "tenfuse/ops/random.hpp"

namespace tenfuse::nn {

struct LayerNormOptions {
  double eps = 1e-5;
  /// Without it there is neither weight nor bias.
  bool elementwise_affine = true;
  bool bias = true;
  DType dtype = DType::Float32;
  Device device{};
};

/// `layer_norm` over the last axes. The weight starts as ones, and the bias as zeros. As in Linear,
/// a narrower `x` makes it compute from rounded copies of them.
class TENFUSE_API LayerNorm : public Module {
 public:
  explicit LayerNorm(const Shape& normalized_shape, const LayerNormOptions& options = {});

  Tensor forward(const Tensor& x) const override;
  /// Either may be undefined.
  const Tensor& weight() const { return weight_; }
  const Tensor& bias() const { return bias_; }

 private:
  Shape shape_;
  double eps_;
  Tensor weight_;
  Tensor bias_;
};

struct RMSNormOptions {
  std::optional<double> eps{};
  bool elementwise_affine = true;
  DType dtype = DType::Float32;
  Device device{};
};

/// `rms_norm` over the last axes; otherwise as LayerNorm.
class TENFUSE_API RMSNorm : public Module {
 public:
  explicit RMSNorm(const Shape& normalized_shape, const RMSNormOptions& options = {});

  Tensor forward(const Tensor& x) const override;
  const Tensor& weight() const { return weight_; }

 private:
  Shape shape_;
  std::optional<double> eps_;
  Tensor weight_;
};

struct EmbeddingOptions {
  /// This row starts as zeros, and gets no gradient.
  std::optional<int64_t> padding_idx{};
  DType dtype = DType::Float32;
  Device device{};
};

/// A table of vectors, which start standard normal.
class TENFUSE_API Embedding : public Module {
 public:
  Embedding(int64_t num_embeddings, int64_t embedding_dim, const EmbeddingOptions& options = {},
            const Generator& generator = default_generator());
  /// A layer on the memory of `embeddings`, which is trained unless it is frozen.
  static Embedding from_pretrained(const Tensor& embeddings, bool freeze = true,
                                   std::optional<int64_t> padding_idx = {});

  Tensor forward(const Tensor& indices) const override;
  /// [num_embeddings, embedding_dim].
  const Tensor& weight() const { return weight_; }

 private:
  Embedding(const Tensor& table, std::optional<int64_t> padding_idx);

  Tensor weight_;
  std::optional<int64_t> padding_idx_;
};

/// `dropout` while training, and otherwise nothing.
class TENFUSE_API Dropout : public Module {
 public:
  explicit Dropout(double p = 0.5, const Generator& generator = default_generator());

  Tensor forward(const Tensor& x) const override;
  double p() const { return p_; }

 private:
  double p_;
  Generator generator_;
};

}  // namespace tenfuse::nn
