// Autograd, the parts of `tenfuse.nn` that C++ shares, and the optimizers.

#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include "bindings.hpp"
#include "tenfuse/autograd.hpp"
#include "tenfuse/nn.hpp"
#include "tenfuse/optim.hpp"

namespace tenfuse::python {
namespace {

/// Stands for a module written in Python, so that its parameters get the library's own rules.
class Parameters : public nn::Module {
 public:
  explicit Parameters(nn::NamedTensors named) : named_(std::move(named)) {}
  Tensor forward(const Tensor& x) const override { return x; }
  nn::NamedTensors named_parameters() const override { return named_; }

 private:
  nn::NamedTensors named_;
};

void load_state_dict(nn::NamedTensors parameters,
                     const nb::typed<nb::dict, std::string, Given<Tensor>>& given) {
  std::map<std::string, Tensor> state;
  for (const auto [key, value] : given) {
    state[convert<std::string>("load_state_dict", key)] = convert<Tensor>("load_state_dict", value);
  }
  without_gil([&] { Parameters(std::move(parameters)).load_state_dict(state); });
}

std::tuple<Tensor, std::optional<Tensor>> linear_parameters(int64_t in_features,
                                                            int64_t out_features, bool bias,
                                                            DType dtype, Device device,
                                                            const Generator& generator) {
  const nn::Linear layer(in_features, out_features,
                         {.bias = bias, .dtype = dtype, .device = device}, generator);
  return {layer.weight(), if_defined(layer.bias())};
}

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
  module.def("_load_state_dict", &load_state_dict);
  define(module, "_linear_parameters", &linear_parameters, "in_features"_a, "out_features"_a,
         "bias"_a, "dtype"_a, "device"_a.none(), "generator"_a.none());
  bind_optimizers(module);
}

}  // namespace tenfuse::python
