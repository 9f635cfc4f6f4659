#pragma once

// Python functions that the library keeps, in ways that let Python collect a cycle through them.

#include <functional>

#include "bindings.hpp"

namespace tenfuse::python {

/// A function that a Python object owns, and that the library may call for as long as that lives.
class WeakCallback {
 public:
  explicit WeakCallback(nb::handle function);
  /// Needs the GIL. Raises InvalidArgument, in the name of `op`, if the function is gone.
  nb::object get(const char* op) const;

 private:
  std::shared_ptr<PyObject> reference_;
};

/// Holds `object` for the library, which may copy the result and let go of it on any thread.
std::shared_ptr<PyObject> shared_reference(nb::handle object);

}  // namespace tenfuse::python
