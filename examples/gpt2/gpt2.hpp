#pragma once

// GPT-2, with the names of its published checkpoints.

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tenfuse/nn/containers.hpp"
#include "tenfuse/nn/transformer.hpp"

namespace gpt2 {

namespace tn = tenfuse;
using tn::Tensor;

/// What config.json says.
struct Config {
  int64_t vocab_size;
  int64_t n_positions;
  int64_t n_embd;
  int64_t n_layer;
  int64_t n_head;
  int64_t n_inner;
  tn::Activation activation;
  double layer_norm_epsilon;
  double embd_pdrop;
  double attn_pdrop;
  double resid_pdrop;
  /// -1 if there is none.
  int64_t eos_token_id;
  /// The whole file, which `save` writes again.
  std::string text;

  /// Throws FormatError for a damaged file, and for a variant of GPT-2 that is not built here.
  static Config read(const std::filesystem::path& path);
  /// Throws IndexOutOfRange for an id outside the vocabulary.
  void check_tokens(const std::vector<int64_t>& tokens) const;
};

/// The keys and values of the tokens so far.
class Cache {
 public:
  Cache(const Config& config, int64_t batch, int64_t capacity, const tn::TensorOptions& options);

  /// From now on the position lives on the device and no shape changes, so a step can be captured.
  void fix_shapes();
  /// The positions of the next `count` tokens: the whole prompt at first, and then one.
  Tensor begin_step(int64_t count);
  /// Stores `fresh`, which is [2, batch, heads, count, width], and attends to all that is stored.
  Tensor attend(int64_t layer, const Tensor& query, const Tensor& fresh) const;

 private:
  std::vector<Tensor> layers_;
  Tensor slots_;
  int64_t length_ = 0;
  /// Defined once the shapes are fixed.
  Tensor position_;
  Tensor is_new_;
  Tensor filled_;
};

class Model : public tn::nn::Module {
 public:
  /// Reads model.safetensors. With `master_weights`, the parameters of a half stay float32.
  Model(const std::filesystem::path& folder, Config config, tn::Device device, tn::DType dtype,
        bool master_weights = false);

  /// The logits [batch, tokens, vocabulary] of the token after each of `ids`.
  Tensor forward(const Tensor& ids) const override;
  /// The mean cross-entropy of `targets`, which are shaped as `ids`.
  Tensor loss(const Tensor& ids, const Tensor& targets) const;
  /// The logits [batch, vocabulary] of the token after the last.
  Tensor next_logits(const Tensor& ids, Cache& cache) const;
  /// Writes config.json and model.safetensors.
  void save(const std::filesystem::path& folder) const;

  const Config& config() const { return config_; }
  tn::TensorOptions options() const { return {.dtype = dtype_, .device = wte_.weight().device()}; }

 private:
  Tensor hidden(const Tensor& ids, Cache* cache) const;
  Tensor padded_logits(const Tensor& x) const;

  Config config_;
  tn::DType dtype_;
  tn::nn::Embedding wte_;
  tn::nn::Embedding wpe_;
  tn::nn::Dropout drop_;
  tn::nn::ModuleList blocks_;
  tn::nn::LayerNorm ln_f_;
  Tensor padding_bias_;
};

struct Sampling {
  /// 0 always takes the likeliest token.
  double temperature = 0;
  /// Draws from this many of the likeliest; 0 means from all.
  int64_t top_k = 0;
  uint64_t seed = 0;
};

/// Gives `take` up to `count` tokens that follow `prompt`, until it returns false. With `captured`,
/// every step after the first is a replay of one graph.
void generate(const Model& model, const std::vector<int64_t>& prompt, int64_t count,
              const Sampling& sampling, bool captured, const std::function<bool(int64_t)>& take);

}  // namespace gpt2
