#include "tenfuse/io.hpp"

#include <iostream>
#include <new>
#include <set>

#include "io/elements.hpp"
#include "io/formats.hpp"
#include "io/reject.hpp"
#include "io/text.hpp"
#include "tenfuse/quantized.hpp"

namespace tenfuse {
namespace {

using io::Format;

/// `read(file, format)`, with errors that name the file.
template <class Read>
auto read_file(const std::string& path, const Read& read) {
  const platform::InputFile file("load", platform::expand_home(path));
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

bool is_numpy(Format format) { return format == Format::Npy || format == Format::Npz; }

void check_tensors(const std::string& path, const NamedTensors& tensors, Format format) {
  std::set<std::string_view> names;
  // Broadcast views cost no memory, so their sizes can add up to anything.
  int64_t room = int64_t{1} << 62;
  for (const auto& [name, tensor] : tensors) {
    if (!names.insert(name).second) {
      refuse<InvalidArgument>(path, "two tensors are named ", io::in_quotes(name));
    }
    if (!tensor.defined()) {
      refuse<InvalidArgument>(path, "the tensor ", io::in_quotes(name), " is undefined");
    }
    if (is_quantized(tensor) && format != Format::Gguf) {
      refuse<DTypeMismatch>(path, io::in_quotes(name),
                            " is quantized; use .gguf, or dequantize it");
    }
    if (is_numpy(format) && io::element_type(tensor.dtype()).numpy_name.empty()) {
      refuse<DTypeMismatch>(path, "NumPy has no ", tensor.dtype(), ", the dtype of ",
                            io::in_quotes(name), "; convert it to float32, or use .safetensors");
    }
    if ((room -= io::stored_bytes(tensor)) < 0) {
      refuse<InvalidArgument>(path, "the tensors take more than 2^62 bytes");
    }
  }
}

void check_metadata(const std::string& path, const Metadata& metadata) {
  if (is_numpy(io::format_by_name(path)) && !metadata.empty()) {
    refuse<InvalidArgument>(path, "NumPy's formats hold no metadata; use .safetensors");
  }
}

void print_left_out(const std::string& path, const FileContents& contents) {
  for (const auto& [name, reason] : contents.left_out) {
    std::cerr << concat("tenfuse: load: ", path, ": left out ", io::in_quotes(name), ": ", reason,
                        '\n');
  }
}

}  // namespace

void save(const std::string& path, const TensorMap& tensors, const Metadata& metadata,
          const SaveOptions& options) {
  save_in_order(path, {tensors.begin(), tensors.end()}, metadata, options);
}

void save_in_order(const std::string& path, const NamedTensors& tensors, const Metadata& metadata,
                   const SaveOptions& options) {
  const Format format = io::format_by_name(path);
  check_tensors(path, tensors, format);
  check_metadata(path, metadata);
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
  const std::string target = platform::expand_home(path);
  switch (format) {
    case Format::Safetensors:
      return io::write_safetensors(target, {tensors.begin(), tensors.end()}, metadata);
    case Format::Shards:
      return io::write_shards(target, {tensors.begin(), tensors.end()}, metadata,
                              options.max_shard_bytes);
    case Format::Npz:
      return io::write_npz(target, tensors, options.compress);
    case Format::Gguf:
      return io::write_gguf(target, tensors, {metadata.begin(), metadata.end()});
    case Format::Npy:
      break;
  }
  if (tensors.size() != 1) {
    refuse<InvalidArgument>(path, "an .npy file holds one tensor, not ", tensors.size(),
                            "; use .npz or .safetensors");
  }
  io::write_npy(target, tensors.front().second);
}

void check_writable(const std::string& path, const Metadata& metadata) {
  check_metadata(path, metadata);
  const std::string target = platform::expand_home(path);
  if (io::format_by_name(target) == Format::Shards) io::check_index_path(target);
  const platform::AtomicFile trial("save", target);
}

FileContents load_contents(const std::string& path, Device device, const LoadOptions& options) {
  return read_file(path, [&](const platform::InputFile& file, Format format) -> FileContents {
    switch (format) {
      case Format::Safetensors:
        return io::read_safetensors(file, device, options);
      case Format::Shards:
        return io::read_shards(file, device, options);
      case Format::Npz:
        return io::read_npz(file, device, options);
      case Format::Gguf: {
        GgufContents contents = io::read_gguf(file, device, options);
        return {std::move(contents.tensors), std::move(contents.left_out)};
      }
      case Format::Npy:
        break;
    }
    return {.tensors = {{"arr_0", io::read_npy(file, device, options)}}, .left_out = {}};
  });
}

TensorMap load(const std::string& path, Device device, const LoadOptions& options) {
  const FileContents contents = load_contents(path, device, options);
  print_left_out(path, contents);
  return {contents.tensors.begin(), contents.tensors.end()};
}

Tensor load_tensor(const std::string& path, Device device, const LoadOptions& options) {
  const FileContents contents = load_contents(path, device, options);
  if (const size_t count = contents.tensors.size() + contents.left_out.size(); count != 1) {
    fail<FormatError>("load", path, ": it holds ", count, " tensors, not one");
  }
  if (contents.tensors.empty()) {
    const auto& [name, reason] = *contents.left_out.begin();
    fail<FormatError>("load", path, ": its entry ", io::in_quotes(name), ": ", reason);
  }
  return contents.tensors.front().second;
}

Metadata load_metadata(const std::string& path) {
  return read_file(path, [](const platform::InputFile& file, Format format) {
    if (format == Format::Safetensors) return io::read_safetensors_metadata(file);
    if (format == Format::Shards) return io::read_index_metadata(file);
    Metadata strings;
    if (format != Format::Gguf) return strings;
    for (const auto& [key, value] : io::read_gguf_metadata(file)) {
      if (const auto* text = std::get_if<std::string>(&value)) strings[key] = *text;
    }
    return strings;
  });
}

GgufContents load_gguf(const std::string& path, Device device, const LoadOptions& options) {
  return read_file(path, [&](const platform::InputFile& file, Format /*format*/) {
    return io::read_gguf(file, device, options);
  });
}

std::optional<GgufMetadata> load_gguf_metadata(const std::string& path) {
  return read_file(path, [](const platform::InputFile& file, Format format) {
    return format == Format::Gguf ? std::optional(io::read_gguf_metadata(file)) : std::nullopt;
  });
}

void save_gguf(const std::string& path, const NamedTensors& tensors, const GgufMetadata& metadata) {
  check_tensors(path, tensors, Format::Gguf);
  io::write_gguf(platform::expand_home(path), tensors, metadata);
}

}  // namespace tenfuse
