#include <cstring>
#include <exception>

#include "bindings.hpp"
#include "tenfuse/error.hpp"

namespace tenfuse::python {
namespace {

template <class E>
void translate(const char* name) {
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const E& error) {
          // A message may quote a damaged file, or a path, that is not UTF-8.
          const nb::object message = nb::steal(
              PyUnicode_DecodeUTF8(error.what(), std::strlen(error.what()), "backslashreplace"));
          if (message) PyErr_SetObject(static_cast<PyObject*>(type), message.ptr());
        }
      },
      package_attribute("_errors", name).release().ptr());
}

}  // namespace

void bind_errors() {
  // The latest translator is tried first, so the base class comes first here.
  translate<Error>("Error");
  translate<InvalidArgument>("InvalidArgument");
  translate<ShapeMismatch>("ShapeMismatch");
  translate<BroadcastIncompatible>("BroadcastIncompatible");
  translate<DTypeMismatch>("DTypeMismatch");
  translate<DeviceMismatch>("DeviceMismatch");
  translate<IndexOutOfRange>("IndexOutOfRange");
  translate<NotImplemented>("NotImplemented");
  translate<BackendUnavailable>("BackendUnavailable");
  translate<OutOfMemory>("OutOfMemory");
  translate<FormatError>("FormatError");
}

}  // namespace tenfuse::python
