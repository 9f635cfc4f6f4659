#pragma once

// The parts of `bind_training`, each in the file of its name.

#include <map>

#include "bindings.hpp"

namespace tenfuse::python {

void bind_distributed(nb::module_& module);
void bind_modules(nb::module_& module);
void bind_optimizers(nb::module_& module);

using GivenState = nb::typed<nb::dict, std::string, Given<Tensor>>;
/// The argument of a `load_state_dict`.
std::map<std::string, Tensor> state_in(const GivenState& given);

}  // namespace tenfuse::python
