#include "tenfuse/ops/experts.hpp"

#include "bindings.hpp"
#include "tenfuse/ops/experts_steps.hpp"

namespace tenfuse::python {
namespace {

using Tensors = std::vector<Tensor>;

template <auto kStep>
Tensors forward(const Tensors& inputs, const ActivationFunction& activation) {
  return kStep(inputs, activation);
}

template <auto kStep>
std::vector<std::optional<Tensor>> backward(const Tensor& grad, const Tensors& inputs,
                                            const Tensors& kept,
                                            const ActivationFunction& activation,
                                            const std::vector<bool>& wanted) {
  std::vector<std::optional<Tensor>> gradients;
  for (const Tensor& each : kStep(grad, inputs, kept, activation, wanted))
    gradients.push_back(if_defined(each));
  return gradients;
}

}  // namespace

void bind_experts(nb::module_& module) {
  define(module, "grouped_linear", &grouped_linear, "x"_a, "weight"_a, "offsets"_a,
         "bias"_a = nb::none(), "activation"_a = "none",
         "`linear(x[rows of e], weight[e], bias[e], activation)` for each group e, in one launch.\n"
         "`weight` is [E, N, K], and `offsets[e]`, on the device, the row where group e ends.\n"
         "Rows past the last end give zeros.");
  define(module, "moe", &moe, "x"_a, "w_gate"_a, "w_up"_a, "w_down"_a, "expert_ids"_a,
         "expert_weights"_a, "activation"_a = "silu",
         "For each row of `x`, the weighted sum of its experts' `gated_mlp`. The weights have a\n"
         "leading axis of experts, and the ids and their weights are [..., top_k].");
  define(module, "_grouped_linear_forward", &forward<steps::grouped_linear_forward>, "inputs"_a,
         "activation"_a);
  define(module, "_grouped_linear_backward", &backward<steps::grouped_linear_backward>, "grad"_a,
         "inputs"_a, "kept"_a, "activation"_a, "wanted"_a);
  define(module, "_moe_forward", &forward<steps::moe_forward>, "inputs"_a, "activation"_a);
  define(module, "_moe_backward", &backward<steps::moe_backward>, "grad"_a, "inputs"_a, "kept"_a,
         "activation"_a, "wanted"_a);
}

}  // namespace tenfuse::python
