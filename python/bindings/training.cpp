// Autograd, and the random state.

#include "training.hpp"

#include <nanobind/stl/function.h>

#include "tenfuse/autograd.hpp"
#include "tenfuse/ops/checkpoint.hpp"
#include "tenfuse/ops/function.hpp"
#include "tenfuse/ops/rng_state.hpp"

namespace tenfuse::python {
namespace {

using Tensors = std::vector<Tensor>;
using MaybeTensors = std::vector<std::optional<Tensor>>;

Tensors or_undefined(const MaybeTensors& given) {
  Tensors tensors;
  for (const std::optional<Tensor>& each : given) tensors.push_back(each.value_or(Tensor()));
  return tensors;
}

MaybeTensors or_none(const Tensors& tensors) {
  MaybeTensors given;
  for (const Tensor& each : tensors) given.push_back(if_defined(each));
  return given;
}

/// Gives the outputs, what to save, and the indices of the outputs that have no gradient.
using Forward = std::function<std::tuple<Tensors, MaybeTensors, std::vector<int64_t>>()>;
using Backward = std::function<MaybeTensors(MaybeTensors saved, std::vector<bool>, Tensors grads)>;

Tensors apply_function(const std::string& name, const Forward& forward, const Backward& backward,
                       const MaybeTensors& inputs) {
  const Function function(
      name,
      [&](FunctionContext& context, const Tensors& /*inputs*/) {
        auto [outputs, saved, constant] = forward();
        context.saved_tensors = or_undefined(saved);
        context.non_differentiable = std::move(constant);
        return outputs;
      },
      [backward](const FunctionContext& context, const Tensors& grads) {
        return or_undefined(
            backward(or_none(context.saved_tensors), context.needs_input_grad, grads));
      });
  return function.apply(or_undefined(inputs));
}

/// `run` keeps its own results, which may be any Python value.
void run_checkpointed(const std::function<void(Tensors)>& run, const Tensors& inputs) {
  const TensorFunction function = [run](const Tensors& given) {
    run(given);
    return Tensors();
  };
  checkpoint(function, inputs);
}

}  // namespace

void bind_training(nb::module_& module) {
  module.def("is_grad_enabled", &is_grad_enabled,
             "Whether ops on this thread record their gradients.");
  module.def("set_grad_enabled", &set_grad_enabled, "enabled"_a,
             "Sets whether ops on this thread record their gradients.");
  module.def(
      "_grad",
      [](Given<Tensor> y, Given<std::vector<Tensor>> inputs, Given<Tensor> grad_output,
         bool create_graph, bool retain_graph) {
        return without_gil([=, y = y.as("grad"), inputs = inputs.as("grad"),
                            grad_output = grad_output.as("grad")] {
          return grad(y, inputs, grad_output, create_graph, retain_graph);
        });
      },
      "y"_a, "inputs"_a, "grad_output"_a.none(), "create_graph"_a, "retain_graph"_a);
  module.def("_apply_function", &apply_function);
  module.def("_checkpoint", &run_checkpointed);
  define(module, "get_rng_state", &get_rng_state, "generator"_a = nb::none(),
         "Where a stream stands, ready for `save`: int64 [2], the seed and the counters taken.");
  define(module, "set_rng_state", &set_rng_state, "state"_a, "generator"_a = nb::none(),
         "Makes the stream go on from where `get_rng_state` found it.");
  bind_distributed(module);
  bind_modules(module);
  bind_optimizers(module);
}

}  // namespace tenfuse::python
