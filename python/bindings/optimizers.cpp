// Optimizers and their schedules.

#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>

#include "callbacks.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/optim/lr_scheduler.hpp"
#include "training.hpp"

namespace tenfuse::python {
namespace {

using optim::Optimizer;
using optim::lr_scheduler::LRScheduler;

template <class Holder>
void load_state(const Holder& holder, const GivenState& given) {
  const std::map<std::string, Tensor> state = state_in(given);
  without_gil([&] { holder.load_state_dict(state); });
}

/// `Settings` are the types of the members of `Options`, which Python passes in that order.
template <class Kind, class Options, class... Settings>
void bind_optimizer(nb::module_& module, const char* name) {
  using Tensors = Given<std::vector<Tensor>>;
  const char* op = name + 1;
  nb::class_<Kind, Optimizer>(module, name)
      .def("__init__",
           [op](Kind* self, Tensors parameters, Settings... settings) {
             new (self) Kind(parameters.as(op), Options{settings...});
           })
      .def("add_param_group",
           [op](const Kind& self, Tensors parameters, Settings... settings) {
             self.add_param_group(parameters.as(op), Options{settings...});
           })
      .def("set_options", [](const Kind& self, int64_t group, Settings... settings) {
        self.set_options(Options{settings...}, group);
      });
}

/// The Python schedule owns `function`.
std::function<double(int64_t)> factor_from(nb::handle function) {
  return [callback = WeakCallback(function)](int64_t step) {
    const nb::gil_scoped_acquire gil;
    if (!gil.is_valid()) throw InvalidArgument("LambdaLR: the interpreter is ending");
    return static_cast<double>(nb::float_(callback.get("LambdaLR")(step)));
  };
}

void bind_schedules(nb::module_& module) {
  using namespace optim::lr_scheduler;
  nb::class_<LRScheduler>(module, "_LRScheduler")
      .def("step", &LRScheduler::step)
      .def("last_epoch", &LRScheduler::last_epoch)
      .def("get_last_lr", &LRScheduler::get_last_lr)
      .def("state_dict", &LRScheduler::state_dict)
      .def("load_state_dict", &load_state<LRScheduler>);
  module.def("_lambda_lr",
             [](const Optimizer& optimizer, const nb::callable& factor) -> LRScheduler {
               return LambdaLR(optimizer, factor_from(factor));
             });
  module.def("_lambda_lrs", [](const Optimizer& optimizer, const nb::list& given) -> LRScheduler {
    std::vector<std::function<double(int64_t)>> factors;
    for (const nb::handle factor : given) factors.push_back(factor_from(factor));
    return LambdaLR(optimizer, std::move(factors));
  });
  module.def("_linear_lr",
             [](const Optimizer& optimizer, double start, double end,
                int64_t total) -> LRScheduler { return LinearLR(optimizer, start, end, total); });
  module.def("_cosine_lr",
             [](const Optimizer& optimizer, int64_t t_max, double least) -> LRScheduler {
               return CosineAnnealingLR(optimizer, t_max, least);
             });
  module.def("_sequential_lr",
             [](const Optimizer& optimizer, const std::vector<LRScheduler>& schedulers,
                const std::vector<int64_t>& milestones) -> LRScheduler {
               return SequentialLR(optimizer, schedulers, milestones);
             });
}

}  // namespace

void bind_optimizers(nb::module_& module) {
  using namespace optim;
  using Betas = std::array<double, 2>;
  nb::class_<Optimizer>(module, "_Optimizer")
      .def("step", &Optimizer::step, nb::call_guard<ReleasedGil>())
      .def("step_if",
           [](const Optimizer& self, Given<Tensor> given) {
             without_gil([&, condition = given.as("step_if")] { self.step_if(condition); });
           })
      .def("zero_grad", &Optimizer::zero_grad)
      .def("lr", &Optimizer::lr)
      .def("initial_lr", &Optimizer::initial_lr)
      .def("set_parameters",
           [](const Optimizer& self, Given<std::vector<std::vector<Tensor>>> groups) {
             self.set_parameters(groups.as("param_groups"));
           })
      .def("set_lr", nb::overload_cast<double, int64_t>(&Optimizer::set_lr, nb::const_))
      .def("state_dict", &Optimizer::state_dict, nb::call_guard<ReleasedGil>())
      .def("load_state_dict", &load_state<Optimizer>);
  bind_optimizer<SGD, SGDOptions, double, double, double, double, bool, bool>(module, "_SGD");
  bind_optimizer<Adam, AdamOptions, double, Betas, double, double, bool, bool, bool>(module,
                                                                                     "_Adam");
  bind_optimizer<AdamW, AdamWOptions, double, Betas, double, double, bool, bool>(module, "_AdamW");
  bind_optimizer<RMSprop, RMSpropOptions, double, double, double, double, double, bool, bool>(
      module, "_RMSprop");
  bind_schedules(module);
}

}  // namespace tenfuse::python
