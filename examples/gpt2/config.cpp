#include <fstream>
#include <nlohmann/json.hpp>

#include "gpt2.hpp"
#include "tenfuse/error.hpp"

namespace gpt2 {
namespace {

using Json = nlohmann::json;

int64_t size_of(const Json& json, const std::string& key, int64_t absent) {
  if (!json.contains(key) || json[key].is_null()) return absent;
  if (!json[key].is_number_integer() || json[key] < 1 || json[key] > INT32_MAX) {
    throw std::invalid_argument(key + " must be a positive integer");
  }
  return json[key];
}

void check_variant(const Json& json) {
  const Json built = {{"model_type", "gpt2"},
                      {"tie_word_embeddings", true},
                      {"scale_attn_weights", true},
                      {"scale_attn_by_inverse_layer_idx", false}};
  for (const auto& [key, value] : built.items()) {
    if (json.value(key, value) != value)
      throw std::invalid_argument(key + " must be " + value.dump());
  }
}

tn::Activation activation_of(const std::string& name) {
  if (name == "gelu_new" || name == "gelu_pytorch_tanh") return tn::Activation::GeluTanh;
  return tn::parse_activation(name);
}

Config parse(const Json& json) {
  check_variant(json);
  const int64_t width = size_of(json, "n_embd", 768);
  const Json last = json.value("eos_token_id", Json());
  Config config = {.vocab_size = size_of(json, "vocab_size", 50257),
                   .n_positions = size_of(json, "n_positions", 1024),
                   .n_embd = width,
                   .n_layer = size_of(json, "n_layer", 12),
                   .n_head = size_of(json, "n_head", 12),
                   .n_inner = size_of(json, "n_inner", 4 * width),
                   .activation = activation_of(json.value("activation_function", "gelu_new")),
                   .layer_norm_epsilon = json.value("layer_norm_epsilon", 1e-5),
                   .embd_pdrop = json.value("embd_pdrop", 0.1),
                   .attn_pdrop = json.value("attn_pdrop", 0.1),
                   .resid_pdrop = json.value("resid_pdrop", 0.1),
                   .eos_token_id = last.is_null() ? -1 : last.get<int64_t>(),
                   .text = json.dump(2)};
  if (width % config.n_head != 0) throw std::invalid_argument("n_head must divide n_embd");
  return config;
}

}  // namespace

Config Config::read(const std::filesystem::path& path) {
  std::ifstream file(path);
  if (!file) throw tn::InvalidArgument("cannot open " + path.string());
  try {
    return parse(Json::parse(file));
  } catch (const std::exception& error) {
    throw tn::FormatError(path.string() + ": " + error.what());
  }
}

void Config::check_tokens(const std::vector<int64_t>& tokens) const {
  for (const int64_t token : tokens) {
    if (token >= 0 && token < vocab_size) continue;
    throw tn::IndexOutOfRange("token " + std::to_string(token) + " is outside the vocabulary of " +
                              std::to_string(vocab_size));
  }
}

}  // namespace gpt2
