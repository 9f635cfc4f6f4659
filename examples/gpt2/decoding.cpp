#include "gpt2.hpp"
#include "tenfuse/ops/attention.hpp"
#include "tenfuse/ops/gather.hpp"
#include "tenfuse/ops/sorting.hpp"
#include "tenfuse/tenfuse.hpp"

namespace gpt2 {
namespace {

/// The largest of logits plus Gumbel noise is a draw from their softmax, and needs no host.
Tensor draw(const Tensor& logits, double temperature, const tn::Generator& generator) {
  const auto noisy = [](const tn::Expr& logit, const tn::Expr& uniform, const tn::Expr& heat) {
    return logit - heat * tn::log(-tn::log(uniform));
  };
  const Tensor uniform = tn::rand(logits.shape(), {.device = logits.device()}, generator);
  return tn::argmax(tn::fused_map(noisy, logits, uniform, temperature), 1, true);
}

/// A column of tokens.
Tensor choose(const Tensor& logits, const Sampling& sampling, const tn::Generator& generator) {
  if (sampling.temperature == 0) return tn::argmax(logits, 1, true);
  if (sampling.top_k == 0 || sampling.top_k >= logits.shape()[1]) {
    return draw(logits, sampling.temperature, generator);
  }
  const auto [values, tokens] = tn::topk(logits, sampling.top_k);
  return tn::gather(tokens, 1, draw(values, sampling.temperature, generator));
}

}  // namespace

Cache::Cache(const Config& config, int64_t batch, int64_t capacity,
             const tn::TensorOptions& options)
    : slots_(tn::arange(0, capacity, 1, {.device = options.device})) {
  const tn::Shape shape = {2, batch, config.n_head, capacity, config.n_embd / config.n_head};
  for (int64_t i = 0; i < config.n_layer; ++i) layers_.push_back(tn::zeros(shape, options));
}

void Cache::fix_shapes() { position_ = tn::full({1}, length_ - 1, {.device = slots_.device()}); }

Tensor Cache::begin_step(int64_t count) {
  if (length_ > 0 && count != 1) throw tn::InvalidArgument("after the prompt, a step is one token");
  if (!position_.defined()) {
    length_ += count;
    return tn::slice(slots_, 0, length_ - count, length_);
  }
  position_ += 1;
  is_new_ = tn::expand_dims(slots_ == position_, 1);
  filled_ = position_ + 1;
  return position_;
}

Tensor Cache::attend(int64_t layer, const Tensor& query, const Tensor& fresh) const {
  const int64_t count = query.shape()[2];
  Tensor stored = layers_[layer];
  if (position_.defined()) {
    tn::assign(stored, tn::where(is_new_, fresh, stored));
    return tn::fused_attention(query, tn::select(stored, 0, 0), tn::select(stored, 0, 1), {}, {},
                               {.kv_length = filled_});
  }
  stored = tn::slice(stored, 3, 0, length_);
  tn::assign(tn::slice(stored, 3, -count, {}), fresh);
  return tn::scaled_dot_product_attention(query, tn::select(stored, 0, 0), tn::select(stored, 0, 1),
                                          {.is_causal = count > 1});
}

void generate(const Model& model, const std::vector<int64_t>& prompt, int64_t count,
              const Sampling& sampling, bool captured, const std::function<bool(int64_t)>& take) {
  const Config& config = model.config();
  const int64_t length = std::ssize(prompt);
  config.check_tokens(prompt);
  if (length == 0 || count > config.n_positions + 1 - length) {
    throw tn::InvalidArgument("the prompt needs a token, and with the new ones must fit in " +
                              std::to_string(config.n_positions) + " positions");
  }
  if (count <= 0) return;
  const auto guard = tn::no_grad();
  const tn::Device device = model.options().device;
  const tn::Generator generator(sampling.seed);
  Cache cache(config, 1, length + count, model.options());
  const auto next = [&](const Tensor& ids) {
    return choose(model.next_logits(ids, cache), sampling, generator);
  };
  const Tensor token = next(tn::expand_dims(tn::asarray(prompt, {.device = device}), 0));
  const auto step = [&] { tn::assign(token, next(token)); };

  std::optional<tn::Graph> graph;
  while (take(token.item<int64_t>()) && --count > 0) {
    if (graph) {
      graph->replay();
    } else if (captured) {
      cache.fix_shapes();
      graph = tn::capture(step, device);
    } else {
      step();
    }
  }
}

}  // namespace gpt2
