// Attention. `_attention.py` traces the functions.

#include "tenfuse/ops/attention.hpp"

#include "bindings.hpp"
#include "epilogue.hpp"

namespace tenfuse::python {
namespace {

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                 double dropout_p, bool is_causal, std::optional<double> scale, bool enable_gqa,
                 const Generator& generator) {
  return scaled_dot_product_attention(query, key, value,
                                      {mask, dropout_p, is_causal, scale, enable_gqa}, generator);
}

ScoreMod score_mod_of(const Traced* traced) {
  if (traced == nullptr) return {};
  return [traced](const auto&... parameters) { return (*traced)(std::array{parameters...}); };
}

MaskMod mask_mod_of(const Traced* traced) {
  if (traced == nullptr) return {};
  return [traced](const auto&... parameters) { return (*traced)(std::array{parameters...}); };
}

std::vector<Tensor> attend(Given<Tensor> query, Given<Tensor> key, Given<Tensor> value,
                           const Traced* score_mod, const Traced* mask_mod,
                           const BlockMask* block_mask, Given<std::optional<double>> scale,
                           Given<bool> enable_gqa, Given<double> dropout_p, Given<bool> return_lse,
                           Given<Tensor> kv_start, Given<Tensor> kv_length, Given<Tensor> q_offset,
                           Given<Tensor> dropout_seed, Given<Generator> given_generator) {
  const char* op = "fused_attention";
  const Tensor q = query.as(op), k = key.as(op), v = value.as(op);
  const FusedAttentionOptions options = {scale.as(op),       enable_gqa.as(op), dropout_p.as(op),
                                         kv_start.as(op),    kv_length.as(op),  q_offset.as(op),
                                         dropout_seed.as(op)};
  const Generator generator = given_generator.as(op);
  const bool with_lse = return_lse.as(op);
  const ScoreMod score = score_mod_of(score_mod);
  std::variant<MaskMod, BlockMask> mask = mask_mod_of(mask_mod);
  if (block_mask != nullptr) mask = *block_mask;
  const ReleasedGil released;
  if (!with_lse) return {fused_attention(q, k, v, score, mask, options, generator)};
  const auto [output, lse] = fused_attention_with_lse(q, k, v, score, mask, options, generator);
  return {output, lse};
}

BlockMask find_blocks(const Traced& mask_mod, Given<std::optional<int64_t>> batch,
                      Given<std::optional<int64_t>> heads, Given<int64_t> q_length,
                      Given<int64_t> kv_length, Given<Device> device) {
  const char* op = "create_block_mask";
  const std::tuple arguments{mask_mod_of(&mask_mod), batch.as(op),     heads.as(op),
                             q_length.as(op),        kv_length.as(op), device.as(op)};
  const ReleasedGil released;
  return std::apply(create_block_mask, arguments);
}

}  // namespace

void bind_attention(nb::module_& module) {
  define(module, "scaled_dot_product_attention", &attention, "query"_a, "key"_a, "value"_a,
         "attn_mask"_a = nb::none(), "dropout_p"_a = 0.0, "is_causal"_a = false, nb::kw_only(),
         "scale"_a = nb::none(), "enable_gqa"_a = false, "generator"_a = nb::none(),
         "`softmax(query @ key.mT * scale + mask) @ value`, for [..., L, E], [..., S, E] and\n"
         "[..., S, V]. A bool mask is True where a query may attend, and a floating one is added.\n"
         "With `is_causal`, query i sees keys 0 to i. `scale` defaults to 1 / sqrt(E). With\n"
         "`enable_gqa`, keys and values may have fewer heads (axis -3). A query with every key\n"
         "masked gives zeros.");
  nb::class_<Traced>(module, "_Traced")
      .def("__init__", [](Traced* self, std::string text, Given<std::vector<Scalar>> numbers,
                          Given<std::vector<Tensor>> tensors) {
        const char* op = "fused_attention";
        new (self) Traced{std::move(text), numbers.as(op), tensors.as(op)};
      });
  nb::class_<BlockMask>(module, "BlockMask",
                        "A `mask_mod` whose empty and full blocks have been found, by\n"
                        "`create_block_mask`.")
      .def_prop_ro(
          "shape", [](const BlockMask& self) { return self.shape(); },
          "(batch, heads, queries, keys), with 1 for an axis that broadcasts.")
      .def_prop_ro("device", &BlockMask::device, "Where its tensors are.");
  module.def("_create_block_mask", &find_blocks, "mask_mod"_a, "batch"_a.none(), "heads"_a.none(),
             "q_length"_a, "kv_length"_a, "device"_a.none());
  module.def("_fused_attention", &attend, "query"_a.none(), "key"_a.none(), "value"_a.none(),
             "score_mod"_a.none(), "mask_mod"_a.none(), "block_mask"_a.none(), "scale"_a.none(),
             "enable_gqa"_a, "dropout_p"_a, "return_lse"_a, "kv_start"_a.none(),
             "kv_length"_a.none(), "q_offset"_a.none(), "dropout_seed"_a.none(),
             "generator"_a.none());
}

}  // namespace tenfuse::python
