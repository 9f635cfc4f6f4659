// The parts of `tenfuse.nn` that C++ shares.

#include <nanobind/stl/pair.h>

#include "tenfuse/binding.hpp"
#include "tenfuse/nn/clip_grad.hpp"
#include "tenfuse/nn/linear.hpp"
#include "tenfuse/nn/parameter.hpp"
#include "training.hpp"

namespace tenfuse::python {
namespace {

/// Stands for a module written in Python, so that its tensors get the library's own rules.
class TensorHolder : public nn::Module {
 public:
  explicit TensorHolder(nn::NamedTensors named) : named_(std::move(named)) {}
  nn::NamedTensors named_parameters() const override { return named_; }

 private:
  nn::NamedTensors named_;
};

std::pair<std::vector<std::string>, std::vector<std::string>> load_state_dict(
    nn::NamedTensors tensors, const GivenState& given, bool strict) {
  const std::map<std::string, Tensor> state = state_in(given);
  auto [missing, unexpected] =
      without_gil([&] { return TensorHolder(std::move(tensors)).load_state_dict(state, strict); });
  return {std::move(missing), std::move(unexpected)};
}

std::tuple<Tensor, std::optional<Tensor>> linear_parameters(int64_t in_features,
                                                            int64_t out_features, bool bias,
                                                            DType dtype, Device device,
                                                            const Generator& generator) {
  const nn::Linear layer(in_features, out_features,
                         {.bias = bias, .dtype = dtype, .device = device}, generator);
  return {layer.weight(), if_defined(layer.bias())};
}

/// Other threads read tensors under the GIL, or in ops that run without it. Both are held off.
template <class Target>
void move_or_convert(nn::NamedTensors named, Given<Target> given) {
  const TensorHolder tensors(std::move(named));
  const Target target = given.as("to");
  without_gil([&] {
    binding::while_tensors_are_unused([&] {
      const nb::gil_scoped_acquire gil;
      if (gil.is_valid()) tensors.to(target);
    });
  });
}

}  // namespace

std::map<std::string, Tensor> state_in(const GivenState& given) {
  std::map<std::string, Tensor> state;
  for (const auto [key, value] : given) {
    const auto name = convert<std::string>("load_state_dict", key);
    state[name] = convert<Tensor>(("load_state_dict: \"" + name + '"').c_str(), value);
  }
  return state;
}

void bind_modules(nb::module_& module) {
  define(module, "_get_total_norm", &nn::get_total_norm);
  define(module, "_clip_grad_norm", &nn::clip_grad_norm_);
  define(module, "_clip_grad_value", &nn::clip_grad_value_);
  module.def("_load_state_dict", &load_state_dict);
  module.def("_move_tensors", &move_or_convert<Device>);
  module.def("_convert_tensors", &move_or_convert<DType>);
  define(module, "_parameter", &nn::Parameter);
  module.def("_is_parameter", &binding::is_parameter);
  module.def("_mark_module_state", &binding::mark_module_state);
  module.def("_read_only", &binding::read_only);
  module.def("_sources_of", [](const Tensor& x) {
    const auto [module_state, other, dropped] = binding::sources_of(x);
    return std::tuple(module_state, other, dropped);
  });
  define(module, "_linear_parameters", &linear_parameters, "in_features"_a, "out_features"_a,
         "bias"_a, "dtype"_a, "device"_a.none(), "generator"_a.none());
}

}  // namespace tenfuse::python
