#include "tenfuse/nn/transformer.hpp"

#include "core/tensor_lock.hpp"
#include "nn/parameters.hpp"
#include "ops/core/check.hpp"
#include "ops/core/probability.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/dropout.hpp"
#include "tenfuse/ops/embedding.hpp"
#include "tenfuse/ops/norm.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::nn {
namespace {

void check_table(const Tensor& table, std::optional<int64_t> padding_idx) {
  check_floating("Embedding", table);
  if (table.ndim() != 2) {
    fail<ShapeMismatch>("Embedding", "the table is ", table.shape(), "; it must have two axes");
  }
  const int64_t count = table.shape()[0];
  if (padding_idx && (*padding_idx < -count || *padding_idx >= count)) {
    fail<InvalidArgument>("Embedding", "padding_idx is ", *padding_idx, ", and the table has ",
                          count, " rows");
  }
}

}  // namespace

LayerNorm::LayerNorm(const Shape& normalized_shape, const LayerNormOptions& options)
    : shape_(normalized_shape), eps_(options.eps) {
  if (!options.elementwise_affine) return;
  weight_ = register_parameter("weight",
                               ones(shape_, {.dtype = options.dtype, .device = options.device}));
  if (options.bias) bias_ = register_parameter("bias", zeros_like(weight_));
}

Tensor LayerNorm::forward(const Tensor& x) const {
  const UsingTensors in_use;
  check_defined("LayerNorm", {x});
  return layer_norm(x, shape_, narrowed(weight_, x), narrowed(bias_, x), eps_);
}

RMSNorm::RMSNorm(const Shape& normalized_shape, const RMSNormOptions& options)
    : shape_(normalized_shape), eps_(options.eps) {
  if (!options.elementwise_affine) return;
  weight_ = register_parameter("weight",
                               ones(shape_, {.dtype = options.dtype, .device = options.device}));
}

Tensor RMSNorm::forward(const Tensor& x) const {
  const UsingTensors in_use;
  check_defined("RMSNorm", {x});
  return rms_norm(x, shape_, narrowed(weight_, x), eps_);
}

Embedding::Embedding(const Tensor& table, std::optional<int64_t> padding_idx)
    : padding_idx_(padding_idx) {
  check_table(table, padding_idx);
  weight_ = register_parameter("weight", table.detach());
}

Embedding::Embedding(int64_t num_embeddings, int64_t embedding_dim, const EmbeddingOptions& options,
                     const Generator& generator)
    : Embedding(randn({num_embeddings, embedding_dim},
                      {.dtype = options.dtype, .device = options.device}, generator),
                options.padding_idx) {
  if (padding_idx_) assign(select(weight_.detach(), 0, *padding_idx_), 0);
}

Embedding Embedding::from_pretrained(const Tensor& embeddings, bool freeze,
                                     std::optional<int64_t> padding_idx) {
  Embedding layer(embeddings, padding_idx);
  layer.set_requires_grad(!freeze);
  return layer;
}

Tensor Embedding::forward(const Tensor& indices) const {
  const UsingTensors in_use;
  return embedding(indices, weight_, padding_idx_);
}

Dropout::Dropout(double p, const Generator& generator) : p_(p), generator_(generator) {
  check_probability("Dropout", "p", p);
}

Tensor Dropout::forward(const Tensor& x) const { return dropout(x, p_, training(), generator_); }

}  // namespace tenfuse::nn
