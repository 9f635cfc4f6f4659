#include "native_layers.hpp"

#include <array>

#include "tenfuse/error.hpp"
#include "tenfuse/ops/attention_steps.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/experts_steps.hpp"
#include "tenfuse/ops/layer_steps.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/matmul.hpp"
#include "tenfuse/ops/mlp.hpp"
#include "tenfuse/ops/norm.hpp"
#include "tenfuse/ops/norm_steps.hpp"
#include "tenfuse/ops/rotary.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::python {
namespace {

using Tensors = std::vector<Tensor>;
using Call = const LayerCall&;

Reads all_inputs(Call c) { return {std::vector<bool>(c.in.size(), true)}; }

/// The output at `index`, if forward gave one there.
Tensor kept(Call c, size_t index) { return index < c.out.size() ? c.out[index] : Tensor(); }

/// Inputs: x, weight, bias, residual.
constexpr NativeLayer kLinear{
    .name = "linear",
    .forward = [](Call c) -> Tensors {
      const ActivationFunction& activation = c.settings.activation;
      if (!c.keeps) return {linear(c.in[0], c.in[1], c.in[2], activation, c.in[3])};
      const auto y = steps::linear_forward(c.in[0], c.in[1], c.in[2], activation, c.in[3]);
      return {y.output, y.kept};
    },
    .backward = [](Call c) -> Tensors {
      const ActivationFunction& activation = c.settings.activation;
      const bool in_epilogue = c.earlier.defined() && activation == Activation::None;
      auto d = steps::linear_backward(
          c.grads[0], c.in[0], c.in[1], kept(c, 1).defined() ? c.out[1] : kept(c, 0), activation,
          {c.wants[0] && !in_epilogue, c.wants[1], c.wants[2]}, c.in[2]);
      if (in_epilogue) {
        d.x = gemm(c.grads[0], c.in[1], {.residual = c.earlier});
      } else if (c.earlier.defined()) {
        d.x = d.x + c.earlier;
      }
      return {d.x, d.weight, d.bias};
    },
    .reads = [](Call c) -> Reads {
      return {{c.wants[1], c.wants[0]},
              c.settings.activation != Activation::None && !c.out[1].defined()};
    },
    .has_residual = true,
    .accumulates = true};

/// Inputs: x, w1, b1, w2, b2, residual.
constexpr NativeLayer kMlp{
    .name = "mlp",
    .forward = [](Call c) -> Tensors {
      const auto& [activation, in] = std::tie(c.settings.activation, c.in);
      if (!c.keeps) return {mlp(in[0], in[1], in[2], in[3], in[4], activation, in[5])};
      const auto y = steps::mlp_forward(in[0], in[1], in[2], in[3], in[4], activation, in[5]);
      return {y.output, y.hidden, y.kept};
    },
    .backward = [](Call c) -> Tensors {
      const auto d = steps::mlp_backward(
          c.grads[0], c.in[0], c.in[1], c.in[2], c.in[3], kept(c, 1), kept(c, 2),
          c.settings.activation, {c.wants[0], c.wants[1], c.wants[2], c.wants[3], c.wants[4]});
      return {d.x, d.w1, d.b1, d.w2, d.b2};
    },
    .reads = [](Call c) -> Reads {
      return {{c.wants[1], c.wants[0], false, c.wants[0] || c.wants[1] || c.wants[2]}};
    },
    .has_residual = true};

/// Inputs: x, w_gate, w_up, w_down, residual.
constexpr NativeLayer kGatedMlp{
    .name = "gated_mlp",
    .forward = [](Call c) -> Tensors {
      const auto& [activation, in] = std::tie(c.settings.activation, c.in);
      if (!c.keeps) return {gated_mlp(in[0], in[1], in[2], in[3], activation, in[4])};
      const auto y = steps::gated_mlp_forward(in[0], in[1], in[2], in[3], activation, in[4]);
      return {y.output, y.gate, y.up};
    },
    .backward = [](Call c) -> Tensors {
      const auto d = steps::gated_mlp_backward(c.grads[0], c.in[0], c.in[1], c.in[2], c.in[3],
                                               kept(c, 1), kept(c, 2), c.settings.activation,
                                               {c.wants[0], c.wants[1], c.wants[2], c.wants[3]});
      return {d.x, d.w_gate, d.w_up, d.w_down};
    },
    .reads = [](Call c) -> Reads {
      return {{c.wants[1] || c.wants[2], c.wants[0], c.wants[0], true}};
    },
    .has_residual = true};

/// Inputs: x, w_gate, w_up, w_down, expert_ids, expert_weights.
constexpr NativeLayer kMoe{
    .name = "moe",
    .forward = [](Call c) { return steps::moe_forward(c.in, c.settings.activation); },
    .backward =
        [](Call c) {
          return steps::moe_backward(c.grads[0], c.in, std::span(c.out).subspan(1),
                                     c.settings.activation, c.wants);
        },
    .reads = all_inputs};

/// `work(call)` for the epilogue, whose inputs are a and b, absent for a map, and its operands.
template <class Work>
auto with_epilogue(Call c, const Work& work) {
  if (!c.settings.epilogue) throw InvalidArgument("tenfuse.torch: a fused step has no epilogue");
  const std::vector<Operand> operands(c.in.begin() + 2, c.in.end());
  return work(steps::FusedCall{*c.settings.epilogue, c.in[0], c.in[1], operands, c.wants});
}

constexpr NativeLayer kEpilogue{
    .name = "fused",
    .forward =
        [](Call c) {
          auto [results, more] = with_epilogue(c, steps::fused_forward);
          results.insert(results.end(), more.begin(), more.end());
          return results;
        },
    .backward =
        [](Call c) {
          const steps::FusedForward forward{{c.out[0]}, {c.out.begin() + 1, c.out.end()}};
          return with_epilogue(c, [&](const steps::FusedCall& call) {
            return steps::fused_backward(call, forward, c.grads);
          });
        },
    .reads =
        [](Call c) {
          Reads reads = all_inputs(c);
          reads.inputs[0] = c.wants[1];
          reads.inputs[1] = c.wants[0];
          reads.result = with_epilogue(c, steps::backward_reads_results)[0];
          return reads;
        }};

/// Inputs: x, weight.
constexpr NativeLayer kRmsNorm{
    .name = "rms_norm",
    .forward = [](Call c) -> Tensors {
      if (!c.keeps) return {rms_norm(c.in[0], {c.in[0].shape()[-1]}, c.in[1], c.settings.number)};
      const auto y = steps::rms_norm_forward(c.in[0], c.in[1], c.settings.number);
      return {y.output, y.statistics};
    },
    .backward = [](Call c) -> Tensors {
      const auto d = steps::rms_norm_backward(c.grads[0], c.in[0], c.in[1], c.out[1],
                                              {c.wants[0], c.wants[1]});
      return {d.x, d.weight};
    },
    .reads = all_inputs};

/// Inputs: x, weight, bias.
constexpr NativeLayer kLayerNorm{
    .name = "layer_norm",
    .forward = [](Call c) -> Tensors {
      const double eps = c.settings.number;
      if (!c.keeps) return {layer_norm(c.in[0], {c.in[0].shape()[-1]}, c.in[1], c.in[2], eps)};
      const auto y = steps::layer_norm_forward(c.in[0], c.in[1], c.in[2], eps);
      return {y.output, y.statistics};
    },
    .backward = [](Call c) -> Tensors {
      const auto d = steps::layer_norm_backward(c.grads[0], c.in[0], c.in[1], c.out[1],
                                                {c.wants[0], c.wants[1], c.wants[2]});
      return {d.x, d.weight, d.bias};
    },
    .reads = [](Call) -> Reads {
      return {{true, true}};
    }};

Tensor table(Call c, size_t index) { return broadcast_to(c.in[index], c.in[0].shape()); }

/// Inputs: x, then cos and sin, which broadcast to it and get no gradient.
constexpr NativeLayer kRope{
    .name = "rope",
    .forward = [](Call c) -> Tensors {
      return {rotary_embedding(c.in[0], table(c, 1), table(c, 2))};
    },
    .backward = [](Call c) -> Tensors {
      const Tensor& grad = c.grads[0];
      return {steps::rotary_backward(grad, {}, table(c, 1), table(c, 2), {}, grad.strides()).x};
    },
    .reads = [](Call) -> Reads {
      return {{false, true, true}};
    }};

AttentionInputs attention_inputs(Call c) {
  AttentionInputs inputs{c.in[0], c.in[1], c.in[2], c.settings.attention};
  inputs.options.attn_mask = c.in[3];
  return inputs;
}

/// Inputs: query, key, value and the mask, each with four axes.
constexpr NativeLayer kAttention{.name = "attention",
                                 .forward = [](Call c) -> Tensors {
                                   const auto y = attention_forward(attention_inputs(c), c.keeps);
                                   return {y.output, y.statistics};
                                 },
                                 .backward = [](Call c) -> Tensors {
                                   const auto d = attention_backward(
                                       attention_inputs(c), {c.out[0], c.out[1]}, c.grads[0],
                                       {c.wants[0], c.wants[1], c.wants[2], c.wants[3]});
                                   return {d.begin(), d.end()};
                                 },
                                 .reads = [](Call c) -> Reads {
                                   return {all_inputs(c).inputs, true};
                                 }};

/// `x * mask * factor + skip`, rounded once.
Tensor dropped(const Tensor& x, const Tensor& mask, double factor, const Tensor& skip = {}) {
  static const auto* const alone =
      new Epilogue([](Expr value, Expr keep, Expr scale) { return value * keep * scale; });
  static const auto* const added = new Epilogue(
      [](Expr value, Expr keep, Expr scale, Expr term) { return value * keep * scale + term; });
  return skip.defined() ? fused_map(*added, x, mask, factor, skip)
                        : fused_map(*alone, x, mask, factor);
}

/// Inputs: x, a bool mask, residual.
constexpr NativeLayer kDropout{
    .name = "dropout",
    .forward = [](Call c) -> Tensors {
      return {dropped(c.in[0], c.in[1], c.settings.number, c.in[2])};
    },
    .backward = [](Call c) -> Tensors { return {dropped(c.grads[0], c.in[1], c.settings.number)}; },
    .reads = [](Call) -> Reads {
      return {{false, true}};
    },
    .has_residual = true};

Tensors passed_on(Call c) { return Tensors(c.in.size(), c.grads[0]); }

constexpr NativeLayer kAdd{"add", [](Call c) -> Tensors { return {c.in[0] + c.in[1]}; }, passed_on};

constexpr NativeLayer kMul{.name = "mul",
                           .forward = [](Call c) -> Tensors { return {c.in[0] * c.in[1]}; },
                           .backward = [](Call c) -> Tensors {
                             return {c.wants[0] ? c.grads[0] * c.in[1] : Tensor(),
                                     c.wants[1] ? c.grads[0] * c.in[0] : Tensor()};
                           },
                           .reads = [](Call c) -> Reads {
                             return {{c.wants[1], c.wants[0]}};
                           }};

constexpr NativeLayer kScale{"scale",
                             [](Call c) -> Tensors { return {c.in[0] * c.settings.number}; },
                             [](Call c) -> Tensors { return {c.grads[0] * c.settings.number}; }};

constexpr NativeLayer kCast{
    "cast", [](Call c) -> Tensors { return {c.in[0].astype(c.settings.dtype)}; }, passed_on};

constexpr NativeLayer kReshape{
    "reshape", [](Call c) -> Tensors { return {reshape(c.in[0], c.shape)}; },
    [](Call c) -> Tensors { return {reshape(c.grads[0], c.in[0].shape())}; }};

constexpr NativeLayer kPermute{
    "permute", [](Call c) -> Tensors { return {permute_dims(c.in[0], c.settings.axes)}; },
    [](Call c) -> Tensors { return {unpermuted(c.grads[0], c.settings.axes)}; }};

constexpr NativeLayer kSplit{.name = "split",
                             .forward =
                                 [](Call c) {
                                   const int64_t axis = c.settings.axes[0];
                                   return c.settings.sizes.empty()
                                              ? split(c.in[0], c.in[0].shape()[axis] / 2, axis)
                                              : split(c.in[0], c.settings.sizes, axis);
                                 },
                             .backward = [](Call c) -> Tensors {
                               Tensors pieces = c.grads;
                               for (size_t i = 0; i < pieces.size(); ++i) {
                                 if (!pieces[i].defined()) pieces[i] = zeros_like(c.out[i]);
                               }
                               return {concat(pieces, c.settings.axes[0])};
                             }};

}  // namespace

Tensor unpermuted(const Tensor& x, const Shape& axes) {
  Shape inverse = axes;
  for (int64_t place = 0; place < axes.size(); ++place) inverse[axes[place]] = place;
  return permute_dims(x, inverse);
}

const NativeLayer& native_layer(std::string_view name) {
  for (const NativeLayer* layer :
       {&kLinear, &kMlp, &kGatedMlp, &kLora, &kMoe, &kEpilogue, &kRmsNorm, &kLayerNorm, &kRope,
        &kAttention, &kDropout, &kAdd, &kMul, &kScale, &kCast, &kReshape, &kPermute, &kSplit}) {
    if (layer->name == name) return *layer;
  }
  throw InvalidArgument("tenfuse.torch: there is no native layer " + std::string(name));
}

}  // namespace tenfuse::python
