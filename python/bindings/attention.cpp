// Attention. `_attention.py` traces the functions.

#include "tenfuse/ops/attention.hpp"

#include "bindings.hpp"
#include "epilogue.hpp"
#include "tenfuse/ops/attention_steps.hpp"

namespace tenfuse::python {
namespace {

using Tensors = std::vector<Tensor>;
using Gradients = std::vector<std::optional<Tensor>>;
using In = const Tensor&;

constexpr const char* kFused = "fused_attention";

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                 double dropout_p, bool is_causal, std::optional<double> scale, bool enable_gqa,
                 const Generator& generator) {
  return scaled_dot_product_attention(query, key, value,
                                      {mask, dropout_p, is_causal, scale, enable_gqa}, generator);
}

ScoreMod score_mod_of(const Traced* traced) {
  if (traced == nullptr) return {};
  return [function = *traced](const auto&... parameters) {
    return function(std::array{parameters...});
  };
}

MaskMod mask_mod_of(const Traced* traced) {
  if (traced == nullptr) return {};
  return [function = *traced](const auto&... parameters) {
    return function(std::array{parameters...});
  };
}

void construct(FusedAttentionInputs* self, Given<Tensor> query, Given<Tensor> key,
               Given<Tensor> value, const Traced* score_mod, const Traced* mask_mod,
               const BlockMask* block_mask, Given<std::optional<double>> scale,
               Given<bool> enable_gqa, Given<double> dropout_p, Given<Tensor> kv_start,
               Given<Tensor> kv_length, Given<Tensor> q_offset, Given<Tensor> dropout_seed) {
  const char* op = kFused;
  std::variant<MaskMod, BlockMask> mask = mask_mod_of(mask_mod);
  if (block_mask != nullptr) mask = *block_mask;
  new (self)
      FusedAttentionInputs{query.as(op),
                           key.as(op),
                           value.as(op),
                           score_mod_of(score_mod),
                           std::move(mask),
                           {scale.as(op), enable_gqa.as(op), dropout_p.as(op), kv_start.as(op),
                            kv_length.as(op), q_offset.as(op), dropout_seed.as(op)}};
}

Tensors attend(const FusedAttentionInputs& inputs, Given<bool> return_lse,
               Given<Generator> given_generator) {
  const auto& [q, k, v, score, mask, options] = inputs;
  const Generator generator = given_generator.as(kFused);
  const bool with_lse = return_lse.as(kFused);
  const ReleasedGil released;
  if (!with_lse) return {fused_attention(q, k, v, score, mask, options, generator)};
  const auto [output, lse] = fused_attention_with_lse(q, k, v, score, mask, options, generator);
  return {output, lse};
}

// The steps that `tenfuse.torch` puts on PyTorch's tape. Forward gives its results, and then the
// statistics.

template <class List>
Gradients gradients(const List& all) {
  Gradients list;
  for (const Tensor& each : all) list.push_back(if_defined(each));
  return list;
}

Tensors fused_forward(const FusedAttentionInputs& inputs, bool with_lse) {
  const auto [saved, lse] = without_gil([&] { return fused_attention_forward(inputs, with_lse); });
  if (with_lse) return {saved.output, lse, saved.statistics};
  return {saved.output, saved.statistics};
}

Gradients fused_backward(const FusedAttentionInputs& inputs, Given<Tensor> output,
                         Given<Tensor> statistics, Given<Tensors> leaves, Given<Tensor> grad,
                         Given<Tensor> lse_grad) {
  const AttentionSaved saved = {output.as(kFused), statistics.as(kFused)};
  const AttentionResult grads = {grad.as(kFused), lse_grad.as(kFused)};
  return gradients(without_gil([&, list = leaves.as(kFused)] {
    return fused_attention_backward(inputs, saved, grads, list);
  }));
}

/// Gives the output alone, and on the tape, unless `for_backward`.
Tensors plain_forward(In query, In key, In value, In mask, In seed, double dropout_p,
                      bool is_causal, std::optional<double> scale, bool enable_gqa,
                      bool for_backward) {
  const AttentionInputs inputs = {
      query, key, value, {mask, dropout_p, is_causal, scale, enable_gqa}, seed};
  if (!for_backward) return {attention_recorded(inputs)};
  const auto [output, statistics] = attention_forward(inputs, true);
  return {output, statistics};
}

Gradients plain_backward(In query, In key, In value, In mask, In seed, double dropout_p,
                         bool is_causal, std::optional<double> scale, bool enable_gqa, In output,
                         In statistics, In grad, const std::vector<bool>& wanted) {
  return gradients(attention_backward(
      {query, key, value, {mask, dropout_p, is_causal, scale, enable_gqa}, seed},
      {output, statistics}, grad, {wanted.at(0), wanted.at(1), wanted.at(2), wanted.at(3)}));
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
        new (self) Traced{std::move(text), numbers.as(kFused), tensors.as(kFused)};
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
  nb::class_<FusedAttentionInputs>(module, "_FusedAttention")
      .def("__init__", &construct, "query"_a.none(), "key"_a.none(), "value"_a.none(),
           "score_mod"_a.none(), "mask_mod"_a.none(), "block_mask"_a.none(), "scale"_a.none(),
           "enable_gqa"_a, "dropout_p"_a, "kv_start"_a.none(), "kv_length"_a.none(),
           "q_offset"_a.none(), "dropout_seed"_a.none())
      .def("results", &attend, "return_lse"_a, "generator"_a = nb::none())
      .def("forward", &fused_forward, "with_lse"_a)
      .def("backward", &fused_backward, "output"_a, "statistics"_a, "leaves"_a, "grad"_a.none(),
           "lse_grad"_a = nb::none());
  define(module, "_attention_forward", &plain_forward, "query"_a, "key"_a, "value"_a,
         "attn_mask"_a.none(), "seed"_a.none(), "dropout_p"_a, "is_causal"_a, "scale"_a.none(),
         "enable_gqa"_a, "for_backward"_a);
  define(module, "_attention_backward", &plain_backward, "query"_a, "key"_a, "value"_a,
         "attn_mask"_a.none(), "seed"_a.none(), "dropout_p"_a, "is_causal"_a, "scale"_a.none(),
         "enable_gqa"_a, "output"_a, "statistics"_a, "grad"_a, "wanted"_a);
}

}  // namespace tenfuse::python
