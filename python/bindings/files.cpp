#include <nanobind/stl/map.h>

#include <algorithm>
#include <cctype>
#include <string>

#include "bindings.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/io.hpp"
#include "tenfuse/quantized.hpp"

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

/// Tensors by name, or one alone.
struct Contents {
  NamedTensors tensors;
  bool is_unnamed;
};

template <>
struct Argument<Contents> {
  static constexpr auto kHint =
      Argument<TensorMap>::kHint + nb::detail::const_name(" | ") + Argument<Tensor>::kHint;
  static Contents from(const char* op, nb::handle object) {
    if (nb::hasattr(object, "__dlpack__")) return {{{"arr_0", convert<Tensor>(op, object)}}, true};
    Contents contents{{}, false};
    if (object.is_none()) return contents;
    if (!nb::hasattr(object, "keys")) wrong_type(op, "a dict", object);
    for (nb::handle key : items_of(op, object)) {
      contents.tensors.emplace_back(convert<std::string>(op, key),
                                    convert<Tensor>(op, object[key]));
    }
    return contents;
  }
};

namespace {

bool is_npy(const Path& path) {
  std::string name = path.text;
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  return name.ends_with(".npy");
}

void warn_of_left_out(const Path& path, const FileContents& contents) {
  for (const auto& [name, reason] : contents.left_out) {
    if (PyErr_WarnFormat(PyExc_UserWarning, 1, "load: %s: left out \"%s\": %s", path.text.c_str(),
                         name.c_str(), reason.c_str()) != 0) {
      throw nb::python_error();
    }
  }
}

nb::object wrapped(const Tensor& tensor) {
  if (!is_quantized(tensor)) return nb::cast(tensor);
  return package_attribute("_quantized", "wrapped")(tensor);
}

void save_contents(Given<Path> given_path, Given<Contents> given, Given<Metadata> given_metadata,
                   Given<bool> compress, Given<int64_t> max_shard_bytes) {
  constexpr const char* kOp = "save";
  const Path path = given_path.as(kOp);
  const Contents contents = given.as(kOp);
  const Metadata metadata = given_metadata.as(kOp);
  const SaveOptions options{compress.as(kOp), max_shard_bytes.as(kOp)};
  if (contents.is_unnamed && !is_npy(path)) {
    throw InvalidArgument("save: cannot write " + path.text +
                          ": only an .npy file takes a tensor with no name; pass a dict");
  }
  without_gil([&] { save_in_order(path.text, contents.tensors, metadata, options); });
}

nb::any load_file(Given<Path> given_path, Given<Device> given_device, Given<bool> mmap,
                  Given<bool> widen, Given<int64_t> max_decompressed_bytes) {
  constexpr const char* kOp = "load";
  const Path path = given_path.as(kOp);
  const Device device = given_device.as(kOp);
  const LoadOptions options{mmap.as(kOp), widen.as(kOp), max_decompressed_bytes.as(kOp)};
  const FileContents contents =
      without_gil([&] { return load_contents(path.text, device, options); });
  warn_of_left_out(path, contents);
  const NamedTensors& tensors = contents.tensors;
  if (is_npy(path) && tensors.size() == 1 && tensors.front().first == "arr_0") {
    return nb::borrow<nb::any>(nb::cast(tensors.front().second));
  }
  const nb::dict by_name;
  for (const auto& [name, tensor] : tensors) by_name[nb::cast(name)] = wrapped(tensor);
  return nb::borrow<nb::any>(by_name);
}

nb::any load_only_tensor(Given<Path> given_path, Given<Device> given_device, Given<bool> mmap,
                         Given<bool> widen, Given<int64_t> max_decompressed_bytes) {
  constexpr const char* kOp = "load_tensor";
  const Path path = given_path.as(kOp);
  const Device device = given_device.as(kOp);
  const LoadOptions options{mmap.as(kOp), widen.as(kOp), max_decompressed_bytes.as(kOp)};
  return nb::borrow<nb::any>(
      wrapped(without_gil([&] { return load_tensor(path.text, device, options); })));
}

}  // namespace

void bind_files(nb::module_& module) {
  module.def("_save", &save_contents, "path"_a, "tensors"_a.none(), "metadata"_a.none(),
             "compress"_a, "max_shard_bytes"_a);
  module.attr("_MAX_SHARD_BYTES") = SaveOptions().max_shard_bytes;
  define(
      module, "check_writable", +[](const Path& path) { check_writable(path.text); }, "path"_a,
      "Raises what `save` would for a path that it cannot write, and changes nothing.");
  module.def(
      "load", &load_file, "path"_a, "device"_a = "cpu", nb::kw_only(),
      "mmap"_a = LoadOptions().mmap, "widen"_a = LoadOptions().widen,
      "max_decompressed_bytes"_a = LoadOptions().max_decompressed_bytes,
      "The tensors of a safetensors, GGUF or .npz file or a shard index, in a dict; or the tensor\n"
      "of a file whose name ends in .npy. A damaged file, or a pickle, raises FormatError.\n\n"
      "The order of an .npz or GGUF file is kept, and quantized tensors stay so. An entry that no\n"
      "tensor can hold is left out, with a warning. `widen` reads int16 and uint16 as int32, and\n"
      "uint32 and uint64 as int64. `mmap` maps a safetensors or GGUF file, which no program may\n"
      "then rewrite in place while its tensors are in use.");
  module.def(
      "load_tensor", &load_only_tensor, "path"_a, "device"_a = "cpu", nb::kw_only(),
      "mmap"_a = LoadOptions().mmap, "widen"_a = LoadOptions().widen,
      "max_decompressed_bytes"_a = LoadOptions().max_decompressed_bytes,
      "The tensor of an .npy file, or of any other that holds exactly one. Options are `load`'s.");
  define(
      module, "_load_metadata", +[](const Path& path) { return load_metadata(path.text); },
      "path"_a);
  define(
      module, "load_idx", +[](const Path& path) { return load_idx(path.text); }, "path"_a,
      "The tensor of an IDX file, such as MNIST's, gzipped or plain. int16 is read as int32.");
}

}  // namespace tenfuse::python
