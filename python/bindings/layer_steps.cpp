// The forward and backward steps that `tenfuse.torch` puts on PyTorch's tape. A forward step gives
// its results and then what it keeps; a backward step gives a gradient or None for each input.

#include "tenfuse/ops/layer_steps.hpp"
#include "bindings.hpp"
#include "tenfuse/ops/norm_steps.hpp"

namespace tenfuse::python {
namespace {

using Tensors = std::vector<Tensor>;
using Gradients = std::vector<std::optional<Tensor>>;
using Flags = std::vector<bool>;
using In = const Tensor&;

Tensors outputs(Tensors all) {
  std::erase_if(all, [](In each) { return !each.defined(); });
  return all;
}

Gradients gradients(const Tensors& all) {
  Gradients list;
  for (In each : all) list.push_back(if_defined(each));
  return list;
}

Tensors linear_forward(In x, In weight, In bias, const ActivationFunction& activation,
                       In residual) {
  const auto step = steps::linear_forward(x, weight, bias, activation, residual);
  return outputs({step.output, step.kept});
}

Gradients linear_backward(In grad, In x, In weight, In bias, In kept,
                          const ActivationFunction& activation, const Flags& wanted) {
  const auto d = steps::linear_backward(grad, x, weight, kept, activation,
                                        {wanted.at(0), wanted.at(1), wanted.at(2)}, bias);
  return gradients({d.x, d.weight, d.bias});
}

Tensors mlp_forward(In x, In w1, In b1, In w2, In b2, const ActivationFunction& activation,
                    In residual) {
  const auto step = steps::mlp_forward(x, w1, b1, w2, b2, activation, residual);
  return outputs({step.output, step.hidden, step.kept});
}

Gradients mlp_backward(In grad, In x, In w1, In b1, In w2, In /*b2*/, In hidden, In kept,
                       const ActivationFunction& activation, const Flags& wanted) {
  const auto d =
      steps::mlp_backward(grad, x, w1, b1, w2, hidden, kept, activation,
                          {wanted.at(0), wanted.at(1), wanted.at(2), wanted.at(3), wanted.at(4)});
  return gradients({d.x, d.w1, d.b1, d.w2, d.b2});
}

Tensors gated_mlp_forward(In x, In w_gate, In w_up, In w_down, const ActivationFunction& activation,
                          In residual) {
  const auto step = steps::gated_mlp_forward(x, w_gate, w_up, w_down, activation, residual);
  return outputs({step.output, step.gate, step.up});
}

Gradients gated_mlp_backward(In grad, In x, In w_gate, In w_up, In w_down, In gate, In up,
                             const ActivationFunction& activation, const Flags& wanted) {
  const auto d =
      steps::gated_mlp_backward(grad, x, w_gate, w_up, w_down, gate, up, activation,
                                {wanted.at(0), wanted.at(1), wanted.at(2), wanted.at(3)});
  return gradients({d.x, d.w_gate, d.w_up, d.w_down});
}

Tensors rms_norm_forward(In x, In weight, double eps) {
  const auto step = steps::rms_norm_forward(x, weight, eps);
  return {step.output, step.statistics};
}

Gradients rms_norm_backward(In grad, In x, In weight, In statistics, const Flags& wanted) {
  const auto d =
      steps::rms_norm_backward(grad, x, weight, statistics, {wanted.at(0), wanted.at(1)});
  return gradients({d.x, d.weight});
}

using Operands = Given<std::vector<Operand>>;
constexpr const char* kMatmul = "fused_matmul";

/// Also tells which results backward reads.
std::tuple<Tensors, Flags> epilogue_forward(const Epilogue& epilogue, Given<Tensor> a,
                                            Given<Tensor> b, Operands operands,
                                            const Flags& wanted) {
  const auto list = operands.as(kMatmul);
  const steps::FusedCall call{epilogue, a.as(kMatmul), b.as(kMatmul), list, wanted};
  const ReleasedGil released;
  auto [results, kept] = steps::fused_forward(call);
  results.insert(results.end(), kept.begin(), kept.end());
  return {results, steps::backward_reads_results(call)};
}

Gradients epilogue_backward(const Epilogue& epilogue, Given<Tensors> grads, Given<Tensor> a,
                            Given<Tensor> b, Operands operands, Given<Tensors> results,
                            Given<Tensors> kept, const Flags& wanted) {
  const auto list = operands.as(kMatmul);
  const steps::FusedCall call{epilogue, a.as(kMatmul), b.as(kMatmul), list, wanted};
  const steps::FusedForward forward{results.as(kMatmul), kept.as(kMatmul)};
  return gradients(without_gil(
      [&, given = grads.as(kMatmul)] { return steps::fused_backward(call, forward, given); }));
}

}  // namespace

void bind_layer_steps(nb::module_& module) {
  define(module, "_linear_forward", &linear_forward, "x"_a, "weight"_a, "bias"_a.none(),
         "activation"_a, "residual"_a.none());
  define(module, "_linear_backward", &linear_backward, "grad"_a, "x"_a, "weight"_a, "bias"_a.none(),
         "kept"_a.none(), "activation"_a, "wanted"_a);
  define(module, "_mlp_forward", &mlp_forward, "x"_a, "w1"_a, "b1"_a.none(), "w2"_a, "b2"_a.none(),
         "activation"_a, "residual"_a.none());
  define(module, "_mlp_backward", &mlp_backward, "grad"_a, "x"_a, "w1"_a, "b1"_a.none(), "w2"_a,
         "b2"_a.none(), "hidden"_a.none(), "kept"_a.none(), "activation"_a, "wanted"_a);
  define(module, "_gated_mlp_forward", &gated_mlp_forward, "x"_a, "w_gate"_a, "w_up"_a, "w_down"_a,
         "activation"_a, "residual"_a.none());
  define(module, "_gated_mlp_backward", &gated_mlp_backward, "grad"_a, "x"_a, "w_gate"_a, "w_up"_a,
         "w_down"_a, "gate"_a.none(), "up"_a.none(), "activation"_a, "wanted"_a);
  define(module, "_rms_norm_forward", &rms_norm_forward, "x"_a, "weight"_a.none(), "eps"_a);
  define(module, "_rms_norm_backward", &rms_norm_backward, "grad"_a, "x"_a, "weight"_a.none(),
         "statistics"_a, "wanted"_a);
  module.def("_fused_forward", &epilogue_forward, "epilogue"_a, "a"_a.none(), "b"_a.none(),
             "operands"_a, "wanted"_a);
  module.def("_fused_backward", &epilogue_backward, "epilogue"_a, "grads"_a, "a"_a.none(),
             "b"_a.none(), "operands"_a, "results"_a, "kept"_a, "wanted"_a);
}

}  // namespace tenfuse::python
