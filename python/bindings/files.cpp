#include <nanobind/stl/map.h>

#include "bindings.hpp"
#include "tenfuse/io.hpp"

namespace tenfuse::python {

template <class T>
struct Argument<std::map<std::string, T>> {
  static constexpr auto kHint = nb::detail::const_name("collections.abc.Mapping[str, ") +
                                Argument<T>::kHint + nb::detail::const_name("]");
  static std::map<std::string, T> from(const char* op, nb::handle object) {
    std::map<std::string, T> entries;
    if (object.is_none()) return entries;
    if (!nb::hasattr(object, "keys")) wrong_type(op, "a dict", object);
    for (nb::handle key : items_of(op, object)) {
      entries[convert<std::string>(op, key)] = convert<T>(op, object[key]);
    }
    return entries;
  }
};

void bind_files(nb::module_& module) {
  define(
      module, "save",
      +[](const Path& path, const TensorMap& tensors, const Metadata& metadata) {
        save(path.text, tensors, metadata);
      },
      "path"_a, "tensors"_a, "metadata"_a = nb::none(),
      "Writes a safetensors file. It replaces an existing file in one step, once it is whole and\n"
      "on disk. Equal tensors and metadata give equal bytes.");
  define(
      module, "check_writable", +[](const Path& path) { check_writable(path.text); }, "path"_a,
      "Raises what `save` would for a path that it cannot write, and changes nothing.");
  define(
      module, "load", +[](const Path& path, Device device) { return load(path.text, device); },
      "path"_a, "device"_a = "cpu",
      "The tensors of a safetensors file, by name. A damaged file raises FormatError.");
  define(
      module, "load_metadata", +[](const Path& path) { return load_metadata(path.text); }, "path"_a,
      "The metadata of a safetensors file.");
  define(
      module, "load_idx", +[](const Path& path) { return load_idx(path.text); }, "path"_a,
      "The uint8 tensor of an IDX file, such as MNIST's, gzipped or plain.");
}

}  // namespace tenfuse::python
