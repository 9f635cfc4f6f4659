// Autograd, and the random state.

#include "training.hpp"

#include <nanobind/stl/function.h>

#include "cycles.hpp"
#include "tenfuse/autograd.hpp"
#include "tenfuse/binding.hpp"
#include "tenfuse/error.hpp"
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

nb::handle to_call(const GraphCallback& callback, const nb::gil_scoped_acquire& gil) {
  if (!gil.is_valid()) throw InvalidArgument("backward: the interpreter is ending");
  return callback.function();
}

Tensors apply_function(const std::string& name, const Forward& forward,
                       const nb::callable& backward, const MaybeTensors& inputs) {
  const Function function(
      name,
      [&](FunctionContext& context, const Tensors& /*inputs*/) {
        auto [outputs, saved, constant] = forward();
        context.saved_tensors = or_undefined(saved);
        context.non_differentiable = std::move(constant);
        return outputs;
      },
      GraphCallback(backward));
  return function.apply(or_undefined(inputs));
}

void run_checkpointed(const nb::callable& run, const Tensors& inputs) {
  checkpoint(TensorFunction(GraphCallback(run)), inputs);
}

}  // namespace

Tensors GraphCallback::operator()(const Tensors& inputs) const {
  const nb::gil_scoped_acquire gil;
  to_call(*this, gil)(inputs);
  return {};
}

Tensors GraphCallback::operator()(const FunctionContext& context, const Tensors& grads) const {
  const nb::gil_scoped_acquire gil;
  return or_undefined(nb::cast<MaybeTensors>(
      to_call(*this, gil)(or_none(context.saved_tensors), context.needs_input_grad, grads)));
}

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
  module.def("_borrowed", &binding::borrowed);
  define(module, "_lent", &binding::lent);
  module.def("_checkpoint", &run_checkpointed);
  define(module, "get_rng_state", &get_rng_state, "generator"_a = nb::none(),
         "Where a stream stands, ready for `save`: int64 [2], the seed and the counters taken.\n"
         "A third number counts the children, if the process has forked since it was seeded.");
  define(module, "set_rng_state", &set_rng_state, "state"_a, "generator"_a = nb::none(),
         "Makes the stream go on from where `get_rng_state` found it.");
  watch_collections(module);
  bind_distributed(module);
  bind_modules(module);
  bind_optimizers(module);
}

}  // namespace tenfuse::python
