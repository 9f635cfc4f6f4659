#include <algorithm>
#include <bit>
#include <utility>

#include "core/fail.hpp"
#include "io/safetensors_header.hpp"
#include "platform/files.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr int64_t kLengthBytes = sizeof(uint64_t);

struct Contents {
  safetensors::Header header;
  int64_t data_start;
};

Contents read_header(const platform::InputFile& file, const std::string& path) {
  if (file.size() < kLengthBytes) {
    fail<FormatError>("load", path, ": it has ", file.size(),
                      " bytes, too few for a safetensors file");
  }
  uint64_t length = 0;
  file.read(0, &length, kLengthBytes);
  if (std::cmp_greater(length,
                       std::min(file.size() - kLengthBytes, safetensors::kMaxHeaderBytes))) {
    fail<FormatError>("load", path, ": its header claims ", length, " bytes, but the file has ",
                      file.size(), " and the limit is ", safetensors::kMaxHeaderBytes,
                      "; it is truncated, or no safetensors file");
  }
  std::string text(length, ' ');
  file.read(kLengthBytes, text.data(), std::ssize(text));
  const int64_t data_start = kLengthBytes + std::ssize(text);
  try {
    return {safetensors::parse_header(text, file.size() - data_start), data_start};
  } catch (const FormatError& error) {
    fail<FormatError>("load", path, ": ", error.what());
  }
}

/// NumPy would take such a file for its own.
void check_extension(const std::string& path) {
  if (path.ends_with(".npy") || path.ends_with(".npz")) {
    fail<InvalidArgument>("save", "cannot write ", path,
                          ": the format is safetensors, so end the name with .safetensors");
  }
}

}  // namespace

void save(const std::string& path, const TensorMap& tensors, const Metadata& metadata) {
  check_extension(path);
  std::vector<std::pair<std::string, Tensor>> ordered(tensors.begin(), tensors.end());
  for (const auto& [name, tensor] : ordered) {
    if (!tensor.defined()) fail<InvalidArgument>("save", "the tensor \"", name, "\" is undefined");
  }
  // The widest dtypes come first, which leaves every tensor aligned.
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const auto& named) { return itemsize(named.second.dtype()); });
  safetensors::Header header{.entries = {}, .metadata = metadata};
  int64_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    offset +=
        header.entries.emplace(name, safetensors::Entry{tensor.dtype(), tensor.shape(), offset})
            .first->second.bytes();
  }
  const std::string text = safetensors::format_header(header);
  const uint64_t length = text.size();

  platform::AtomicFile file("save", path);
  file.write(&length, kLengthBytes);
  file.write(text);
  for (const auto& [name, tensor] : ordered) {
    const Tensor host = contiguous(tensor.detach().to(Device()));
    file.write(host.data(), header.entries.at(name).bytes());
  }
  file.commit();
}

void check_writable(const std::string& path) {
  check_extension(path);
  const platform::AtomicFile trial("save", path);
}

TensorMap load(const std::string& path, Device device) {
  const platform::InputFile file("load", path);
  const auto [header, data_start] = read_header(file, path);
  TensorMap tensors;
  for (const auto& [name, entry] : header.entries) {
    const bool is_bool = entry.dtype == DType::Bool;
    // Any byte but 0 is true in a file, while the kernels expect 1.
    const Tensor host = empty(entry.shape, {.dtype = is_bool ? DType::UInt8 : entry.dtype});
    file.read(data_start + entry.offset, host.data(), entry.bytes());
    tensors.emplace(name, host.astype(entry.dtype).to(device));
  }
  return tensors;
}

Metadata load_metadata(const std::string& path) {
  return read_header(platform::InputFile("load", path), path).header.metadata;
}

}  // namespace tenfuse
