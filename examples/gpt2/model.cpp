#include <fstream>
#include <limits>

#include "gpt2.hpp"
#include "tenfuse/ops/attention.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/pad.hpp"
#include "tenfuse/tenfuse.hpp"

namespace gpt2 {
namespace {

/// A linear layer whose weight is [in, out].
struct Conv1D : tn::nn::Module {
  Conv1D(int64_t inputs, int64_t outputs, const tn::TensorOptions& options)
      : weight(register_parameter("weight", tn::empty({inputs, outputs}, options))),
        bias(register_parameter("bias", tn::empty({outputs}, options))) {}

  Tensor project(const Tensor& x, const Tensor& residual = {}) const {
    return tn::gemm(x, weight.astype(x.dtype()), {.bias = bias, .residual = residual});
  }

  Tensor weight;
  Tensor bias;
};

tn::nn::LayerNorm make_norm(const Config& config, const tn::TensorOptions& options) {
  return tn::nn::LayerNorm({config.n_embd}, {.eps = config.layer_norm_epsilon,
                                             .dtype = options.dtype.value_or(tn::DType::Float32),
                                             .device = options.device});
}

tn::nn::Embedding make_table(int64_t rows, const Config& config, const tn::TensorOptions& options) {
  return tn::nn::Embedding::from_pretrained(tn::empty({rows, config.n_embd}, options), false);
}

class Block : public tn::nn::Module {
 public:
  Block(const Config& config, const tn::TensorOptions& options)
      : heads_(config.n_head),
        activation_(config.activation),
        attention_dropout_(config.attn_pdrop),
        ln_1_(register_module("ln_1", make_norm(config, options))),
        c_attn_(register_module("attn.c_attn", Conv1D(config.n_embd, 3 * config.n_embd, options))),
        merge_(register_module("attn.c_proj", Conv1D(config.n_embd, config.n_embd, options))),
        ln_2_(register_module("ln_2", make_norm(config, options))),
        up_(register_module("mlp.c_fc", Conv1D(config.n_embd, config.n_inner, options))),
        down_(register_module("mlp.c_proj", Conv1D(config.n_inner, config.n_embd, options))),
        drop_(register_module("drop", tn::nn::Dropout(config.resid_pdrop))) {}

  /// The residuals are added in the GEMMs' epilogues, unless dropout comes between.
  Tensor apply(Tensor x, Cache* cache, int64_t layer) const {
    const bool drops = training() && drop_.p() > 0;
    const Tensor attended = attend(ln_1_(x), cache, layer);
    x = drops ? x + drop_(merge_.project(attended)) : merge_.project(attended, x);
    return drops ? x + drop_(feed_forward(ln_2_(x), {})) : feed_forward(ln_2_(x), x);
  }

 private:
  Tensor attend(const Tensor& x, Cache* cache, int64_t layer) const {
    const tn::Shape& shape = x.shape();
    const Tensor joined =
        tn::reshape(c_attn_.project(x), {shape[0], shape[1], 3, heads_, shape[2] / heads_});
    Tensor y;
    if (cache != nullptr) {
      const Tensor parts = tn::permute_dims(joined, {2, 0, 3, 1, 4});
      y = cache->attend(layer, tn::select(parts, 0, 0), tn::slice(parts, 0, 1, 3));
    } else {
      std::vector<Tensor> parts = tn::unstack(joined, 2);
      for (Tensor& part : parts) part = tn::transpose(part, 1, 2);
      y = tn::scaled_dot_product_attention(
          parts[0], parts[1], parts[2],
          {.dropout_p = training() ? attention_dropout_ : 0, .is_causal = true});
    }
    return tn::reshape(tn::transpose(y, 1, 2), shape);
  }

  Tensor feed_forward(const Tensor& x, const Tensor& residual) const {
    const auto weight = [&](const Conv1D& layer) {
      return tn::matrix_transpose(layer.weight.astype(x.dtype()));
    };
    return tn::mlp(x, weight(up_), up_.bias, weight(down_), down_.bias, activation_, residual);
  }

  int64_t heads_;
  tn::Activation activation_;
  double attention_dropout_;
  tn::nn::LayerNorm ln_1_;
  Conv1D c_attn_;
  Conv1D merge_;
  tn::nn::LayerNorm ln_2_;
  Conv1D up_;
  Conv1D down_;
  tn::nn::Dropout drop_;
};

/// Rows of 50257 logits would not be aligned, which costs a GPU its fast kernels. So the table has
/// a few rows more, whose logits are -inf.
int64_t padded_size(const Config& config) { return (config.vocab_size + 63) / 64 * 64; }

tn::TensorOptions stored(tn::Device device, tn::DType dtype, bool master_weights) {
  return {.dtype = master_weights ? tn::compute_type(dtype) : dtype, .device = device};
}

/// Checkpoints differ in a prefix, and some hold the causal mask and the tied head too.
tn::TensorMap read_weights(const std::filesystem::path& path, const Config& config) {
  constexpr std::string_view kPrefix = "transformer.";
  tn::TensorMap weights;
  for (const auto& [key, value] : tn::load(path)) {
    if (key.ends_with(".attn.bias") || key.ends_with(".masked_bias") || key == "lm_head.weight")
      continue;
    weights[key.substr(key.starts_with(kPrefix) ? kPrefix.size() : 0)] = value;
  }
  const auto table = weights.find("wte.weight");
  if (table == weights.end() ||
      table->second.shape() != tn::Shape{config.vocab_size, config.n_embd}) {
    throw tn::FormatError(path.string() + ": it needs a wte.weight of [vocab_size, n_embd]");
  }
  table->second = tn::pad(table->second, {0, 0, 0, padded_size(config) - config.vocab_size});
  return weights;
}

}  // namespace

Model::Model(const std::filesystem::path& folder, Config config, tn::Device device, tn::DType dtype,
             bool master_weights)
    : config_(std::move(config)),
      dtype_(dtype),
      wte_(register_module(
          "wte", make_table(padded_size(config_), config_, stored(device, dtype, master_weights)))),
      wpe_(register_module(
          "wpe", make_table(config_.n_positions, config_, stored(device, dtype, master_weights)))),
      drop_(register_module("drop", tn::nn::Dropout(config_.embd_pdrop))),
      blocks_(register_module("h", tn::nn::ModuleList())),
      ln_f_(register_module("ln_f", make_norm(config_, stored(device, dtype, master_weights)))),
      padding_bias_(
          register_buffer("padding_bias", tn::zeros({padded_size(config_)}, options()), false)) {
  tn::assign(tn::slice(padding_bias_, 0, config_.vocab_size, {}),
             -std::numeric_limits<double>::infinity());
  for (int64_t i = 0; i < config_.n_layer; ++i) {
    blocks_.append(Block(config_, stored(device, dtype, master_weights)));
  }
  load_state_dict(read_weights(folder / "model.safetensors", config_));
  eval();
}

Tensor Model::hidden(const Tensor& ids, Cache* cache) const {
  if (ids.ndim() != 2 || ids.shape()[1] > config_.n_positions) {
    throw tn::ShapeMismatch("the ids must be [batch, tokens], with at most " +
                            std::to_string(config_.n_positions) + " tokens");
  }
  const int64_t count = ids.shape()[1];
  const Tensor positions = cache != nullptr ? cache->begin_step(count)
                                            : tn::arange(0, count, 1, {.device = ids.device()});
  Tensor x = drop_((wte_(ids) + wpe_(positions)).astype(dtype_));
  for (int64_t i = 0; i < blocks_.size(); ++i) x = blocks_.at<Block>(i).apply(x, cache, i);
  return x;
}

Tensor Model::padded_logits(const Tensor& x) const {
  return tn::linear(ln_f_(x), wte_.weight().astype(dtype_), padding_bias_);
}

Tensor Model::forward(const Tensor& ids) const {
  return tn::slice(padded_logits(hidden(ids, nullptr)), -1, 0, config_.vocab_size);
}

Tensor Model::loss(const Tensor& ids, const Tensor& targets) const {
  return tn::cross_entropy(tn::flatten(padded_logits(hidden(ids, nullptr)), 0, 1),
                           tn::flatten(targets));
}

Tensor Model::next_logits(const Tensor& ids, Cache& cache) const {
  return tn::slice(padded_logits(tn::select(hidden(ids, &cache), 1, -1)), 1, 0, config_.vocab_size);
}

void Model::save(const std::filesystem::path& folder) const {
  tn::TensorMap weights = state_dict();
  weights["wte.weight"] = tn::slice(weights["wte.weight"], 0, 0, config_.vocab_size);
  std::filesystem::create_directories(folder);
  tn::save(folder / "model.safetensors", weights, {{"format", "pt"}});
  const std::filesystem::path draft = folder / "config.json.new";
  if (!(std::ofstream(draft) << config_.text << std::endl)) {
    throw tn::InvalidArgument("cannot write " + draft.string());
  }
  std::filesystem::rename(draft, folder / "config.json");
}

}  // namespace gpt2
