#include "callbacks.hpp"

#include "tenfuse/error.hpp"

namespace tenfuse::python {

std::shared_ptr<PyObject> shared_reference(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* held) {
            const nb::gil_scoped_acquire gil;
            if (gil.is_valid()) Py_DECREF(held);
          }};
}

WeakCallback::WeakCallback(nb::handle function)
    : reference_(shared_reference(nb::weakref(function))) {}

nb::object WeakCallback::get(const char* op) const {
  nb::object function = nb::handle(reference_.get())();
  if (function.is_none()) {
    throw InvalidArgument(std::string(op) + ": it has been deleted, but a graph still uses it");
  }
  return function;
}

}  // namespace tenfuse::python
