// The forward and backward steps that `tenfuse.torch` puts on PyTorch's tape. A forward step gives
// its results and then what it keeps; a backward step gives a gradient or None for each input.

#include "tenfuse/ops/layer_steps.hpp"

#include "bindings.hpp"
#include "native_layers.hpp"
#include "tenfuse/error.hpp"
#include "torch_bridge.hpp"

namespace tenfuse::python {
namespace {

using Tensors = std::vector<Tensor>;
using Gradients = std::vector<std::optional<Tensor>>;
using Flags = std::vector<bool>;

/// A layer that the public functions call by its name: one with an activation and a residual.
const NativeLayer& dense_layer(std::string_view name, size_t input_count) {
  if ((name == "linear" && input_count == 4) || (name == "mlp" && input_count == 6) ||
      (name == "gated_mlp" && input_count == 5))
    return native_layer(name);
  throw InvalidArgument("tenfuse.torch: these are not the inputs of " + std::string(name));
}

/// Stands for a TorchCall where the tensors are tenfuse's already.
struct OwnCall {
  static Tensor borrow(nb::handle tensor) { return convert<Tensor>("tenfuse.torch", tensor); }
  static ExecutionContext context() { return current_context(); }
  static nb::object hand_over(Tensor x) { return nb::cast(std::move(x)); }
};

template <class Call>
Tensor borrowed(Call& call, nb::handle value) {
  return value.is_none() ? Tensor() : call.borrow(value);
}

template <class Call>
nb::list forward(std::string_view name, nb::handle activation, bool keeps, const nb::args& inputs) {
  const NativeLayer& layer = dense_layer(name, inputs.size());
  const LayerSettings settings{convert<ActivationFunction>(layer.name, activation)};
  Call call;
  LayerCall step{.settings = settings, .keeps = keeps};
  for (nb::handle input : inputs) step.in.push_back(borrowed(call, input));
  const ScopedContext context(call.context());
  nb::list outputs;
  for (Tensor& x : without_gil([&] { return layer.forward(step); })) {
    if (x.defined()) outputs.append(call.hand_over(std::move(x)));
  }
  return outputs;
}

/// `values` has the inputs, then what was kept.
template <class Call>
nb::list backward(std::string_view name, nb::handle activation, nb::handle grad,
                  const nb::tuple& wanted, const nb::args& values) {
  const NativeLayer& layer = dense_layer(name, std::min(wanted.size(), values.size()));
  const LayerSettings settings{convert<ActivationFunction>(layer.name, activation)};
  Call call;
  LayerCall step{.settings = settings, .out = {Tensor()}};
  for (nb::handle flag : wanted) step.wants.push_back(flag.ptr() == Py_True);
  for (nb::handle value : values)
    (step.in.size() < wanted.size() ? step.in : step.out).push_back(borrowed(call, value));
  step.grads.push_back(call.borrow(grad));
  const ScopedContext context(call.context());
  nb::list gradients;
  for (Tensor& x : without_gil([&] { return layer.backward(step); }))
    gradients.append(x.defined() ? call.hand_over(std::move(x)) : nb::none());
  // PyTorch sums a residual's gradient to its shape, and converts it to its dtype.
  gradients.append(step.wants.back() ? grad : nb::none());
  return gradients;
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
  const Tensors given = grads.as(kMatmul);
  Gradients gradients;
  for (const Tensor& each :
       without_gil([&] { return steps::fused_backward(call, forward, given); }))
    gradients.push_back(if_defined(each));
  return gradients;
}

}  // namespace

void bind_layer_steps(nb::module_& module) {
  const auto define_steps = [&](const std::string& suffix, auto* forward_step,
                                auto* backward_step) {
    module.def(("_layer_forward" + suffix).c_str(), forward_step, "name"_a, "activation"_a.none(),
               "keeps"_a, "inputs"_a);
    module.def(("_layer_backward" + suffix).c_str(), backward_step, "name"_a, "activation"_a.none(),
               "grad"_a, "wanted"_a, "values"_a);
  };
  define_steps("", &forward<OwnCall>, &backward<OwnCall>);
  define_steps("_on_torch", &forward<TorchCall>, &backward<TorchCall>);
  module.def("_fused_forward", &epilogue_forward, "epilogue"_a, "a"_a.none(), "b"_a.none(),
             "operands"_a, "wanted"_a);
  module.def("_fused_backward", &epilogue_backward, "epilogue"_a, "grads"_a, "a"_a.none(),
             "b"_a.none(), "operands"_a, "results"_a, "kept"_a, "wanted"_a);
}

}  // namespace tenfuse::python
