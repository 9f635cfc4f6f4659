#pragma once

// The parts of `bind_training`, each in the file of its name.

#include "bindings.hpp"

namespace tenfuse::python {

void bind_modules(nb::module_& module);

}  // namespace tenfuse::python
