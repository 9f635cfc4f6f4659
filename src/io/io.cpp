#include "tenfuse/io.hpp"

#include <new>

#include "io/elements.hpp"
#include "io/formats.hpp"
#include "io/reject.hpp"
#include "io/text.hpp"

namespace tenfuse {
namespace {

using io::Format;

/// `read(file, format)`, with errors that name the file.
template <class Read>
auto read_file(const std::string& path, const Read& read) {
  const platform::InputFile file("load", path);
  try {
    return io::within("load: " + path, [&] { return read(file, io::format_by_content(file)); });
  } catch (const std::bad_alloc&) {
    fail<OutOfMemory>("load", path, ": there is no memory for its header");
  }
}

template <class E, class... Parts>
[[noreturn]] void refuse(const std::string& path, const Parts&... parts) {
  fail<E>("save", "cannot write ", path, ": ", parts...);
}

void check_tensors(const std::string& path, const TensorMap& tensors, bool for_numpy) {
  // Broadcast views cost no memory, so their sizes can add up to anything.
  int64_t room = int64_t{1} << 62;
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined()) {
      refuse<InvalidArgument>(path, "the tensor ", io::in_quotes(name), " is undefined");
    }
    if (for_numpy && io::element_type(tensor.dtype()).numpy_name.empty()) {
      refuse<DTypeMismatch>(path, "NumPy has no ", tensor.dtype(), ", the dtype of ",
                            io::in_quotes(name), "; convert it to float32, or use .safetensors");
    }
    if ((room -= io::stored_bytes(tensor)) < 0) {
      refuse<InvalidArgument>(path, "the tensors take more than 2^62 bytes");
    }
  }
}

}  // namespace

void save(const std::string& path, const TensorMap& tensors, const Metadata& metadata,
          const SaveOptions& options) {
  const Format format = io::format_by_name(path);
  const bool for_numpy = format == Format::Npy || format == Format::Npz;
  check_tensors(path, tensors, for_numpy);
  if (for_numpy && !metadata.empty()) {
    refuse<InvalidArgument>(path, "NumPy's formats hold no metadata; use .safetensors");
  }
  if (options.compress && format != Format::Npz) {
    refuse<InvalidArgument>(path, "only an .npz file can be compressed");
  }
  if (options.max_shard_bytes < 1) {
    refuse<InvalidArgument>(path, "max_shard_bytes is ", options.max_shard_bytes,
                            "; it must be positive");
  }
  if (options.max_shard_bytes != SaveOptions().max_shard_bytes && format != Format::Shards) {
    refuse<InvalidArgument>(path, "for shards, end the name with ", io::kIndexEnding);
  }
  switch (format) {
    case Format::Safetensors:
      return io::write_safetensors(path, tensors, metadata);
    case Format::Shards:
      return io::write_shards(path, tensors, metadata, options.max_shard_bytes);
    case Format::Npz:
      return io::write_npz(path, tensors, options.compress);
    case Format::Npy:
      break;
  }
  if (tensors.size() != 1) {
    refuse<InvalidArgument>(path, "an .npy file holds one tensor, not ", tensors.size(),
                            "; use .npz or .safetensors");
  }
  io::write_npy(path, tensors.begin()->second);
}

void check_writable(const std::string& path) {
  if (io::format_by_name(path) == Format::Shards) io::check_index_path(path);
  const platform::AtomicFile trial("save", path);
}

TensorMap load(const std::string& path, Device device, const LoadOptions& options) {
  return read_file(path, [&](const platform::InputFile& file, Format format) -> TensorMap {
    switch (format) {
      case Format::Safetensors:
        return io::read_safetensors(file, device, options);
      case Format::Shards:
        return io::read_shards(file, device, options);
      case Format::Npz:
        return io::read_npz(file, device, options);
      case Format::Npy:
        break;
    }
    return {{"arr_0", io::read_npy(file, device, options)}};
  });
}

Tensor load_tensor(const std::string& path, Device device, const LoadOptions& options) {
  const TensorMap tensors = load(path, device, options);
  if (tensors.size() != 1) {
    fail<FormatError>("load", path, ": it holds ", tensors.size(), " tensors, not one");
  }
  return tensors.begin()->second;
}

Metadata load_metadata(const std::string& path) {
  return read_file(path, [](const platform::InputFile& file, Format format) {
    if (format == Format::Safetensors) return io::read_safetensors_metadata(file);
    return format == Format::Shards ? io::read_index_metadata(file) : Metadata();
  });
}

}  // namespace tenfuse
