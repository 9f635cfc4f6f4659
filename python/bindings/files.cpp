#include <nanobind/stl/map.h>

#include "bindings.hpp"
#include "tenfuse/error.hpp"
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

/// Tensors by name, or one alone.
struct Contents {
  TensorMap tensors;
  bool is_unnamed;
};

template <>
struct Argument<Contents> {
  static constexpr auto kHint =
      Argument<TensorMap>::kHint + nb::detail::const_name(" | ") + Argument<Tensor>::kHint;
  static Contents from(const char* op, nb::handle object) {
    if (nb::hasattr(object, "__dlpack__")) return {{{"arr_0", convert<Tensor>(op, object)}}, true};
    return {convert<TensorMap>(op, object), false};
  }
};

namespace {

bool is_npy(const Path& path) { return path.text.ends_with(".npy"); }

void save_contents(const Path& path, const Contents& contents, const Metadata& metadata,
                   bool compress, int64_t max_shard_bytes) {
  if (contents.is_unnamed && !is_npy(path)) {
    throw InvalidArgument("save: cannot write " + path.text +
                          ": only an .npy file takes a tensor with no name; pass a dict");
  }
  save(path.text, contents.tensors, metadata, {compress, max_shard_bytes});
}

nb::any load_contents(Given<Path> given_path, Given<Device> given_device, Given<bool> mmap,
                      Given<bool> widen, Given<int64_t> max_decompressed_bytes) {
  constexpr const char* kOp = "load";
  const Path path = given_path.as(kOp);
  const Device device = given_device.as(kOp);
  const LoadOptions options{mmap.as(kOp), widen.as(kOp), max_decompressed_bytes.as(kOp)};
  return nb::borrow<nb::any>(
      is_npy(path) ? nb::cast(without_gil([&] { return load_tensor(path.text, device, options); }))
                   : nb::cast(without_gil([&] { return load(path.text, device, options); })));
}

}  // namespace

void bind_files(nb::module_& module) {
  define(
      module, "save", &save_contents, "path"_a, "tensors"_a, "metadata"_a = nb::none(),
      nb::kw_only(), "compress"_a = false, "max_shard_bytes"_a = SaveOptions().max_shard_bytes,
      "Writes the format that the name ends in: .npz, .npy (one tensor), .safetensors.index.json\n"
      "(an index, with shards beside it), and otherwise safetensors.\n\n"
      "Only safetensors hold metadata, and only .npz can be compressed. What was there is "
      "replaced\n"
      "in one step, once the new is whole and on disk. Equal tensors give equal bytes.");
  define(
      module, "check_writable", +[](const Path& path) { check_writable(path.text); }, "path"_a,
      "Raises what `save` would for a path that it cannot write, and changes nothing.");
  module.def(
      "load", &load_contents, "path"_a, "device"_a = "cpu", nb::kw_only(), "mmap"_a = true,
      "widen"_a = false, "max_decompressed_bytes"_a = LoadOptions().max_decompressed_bytes,
      "The tensors of a safetensors file, a shard index or an .npz file, in a dict; or the tensor\n"
      "of a file whose name ends in .npy. A damaged file, or a pickle, raises FormatError.\n\n"
      "Writing to a tensor never changes the file. Turn `mmap` off if another program may rewrite\n"
      "a safetensors file in place while its tensors are in use. `widen` reads int16 and uint16\n"
      "as int32, and uint32 and uint64 as int64.");
  define(
      module, "load_tensor",
      +[](const Path& path, Device device, bool mmap, bool widen, int64_t max_decompressed_bytes) {
        return load_tensor(path.text, device, {mmap, widen, max_decompressed_bytes});
      },
      "path"_a, "device"_a = "cpu", nb::kw_only(), "mmap"_a = true, "widen"_a = false,
      "max_decompressed_bytes"_a = LoadOptions().max_decompressed_bytes,
      "The tensor of an .npy file, or of any other that holds exactly one. Options are `load`'s.");
  define(
      module, "load_metadata", +[](const Path& path) { return load_metadata(path.text); }, "path"_a,
      "The metadata of a safetensors file or a shard index. NumPy's formats have none.");
  define(
      module, "load_idx", +[](const Path& path) { return load_idx(path.text); }, "path"_a,
      "The uint8 tensor of an IDX file, such as MNIST's, gzipped or plain.");
}

}  // namespace tenfuse::python
