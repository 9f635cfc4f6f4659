// Autograd and the optimizers.

#include <nanobind/stl/array.h>

#include "tenfuse/autograd.hpp"
#include "tenfuse/optim.hpp"
#include "training.hpp"

namespace tenfuse::python {
namespace {

void bind_optimizers(nb::module_& module) {
  using optim::Optimizer;
  using Tensors = Given<std::vector<Tensor>>;
  nb::class_<Optimizer>(module, "_Optimizer")
      .def("step", &Optimizer::step, nb::call_guard<ReleasedGil>())
      .def("zero_grad", &Optimizer::zero_grad)
      .def("lr", &Optimizer::lr)
      .def("set_lr", &Optimizer::set_lr, nb::call_guard<ReleasedGil>());
  module.def(
      "_sgd",
      [](Tensors parameters, double lr, double momentum, double dampening, double weight_decay,
         bool nesterov) -> Optimizer {
        return optim::SGD(parameters.as("SGD"), {lr, momentum, dampening, weight_decay, nesterov});
      });
  module.def("_adamw",
             [](Tensors parameters, double lr, std::array<double, 2> betas, double eps,
                double weight_decay) -> Optimizer {
               return optim::AdamW(parameters.as("AdamW"), {lr, betas, eps, weight_decay});
             });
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
  bind_modules(module);
  bind_optimizers(module);
}

}  // namespace tenfuse::python
