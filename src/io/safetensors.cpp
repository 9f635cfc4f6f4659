#include <algorithm>
#include <utility>

#include "io/formats.hpp"
#include "io/reject.hpp"
#include "io/safetensors_header.hpp"
#include "io/text.hpp"

namespace tenfuse::io {
namespace {

using safetensors::kLengthBytes;

struct Outline {
  safetensors::Header header;
  int64_t data_start;
};

Outline read_header(const platform::InputFile& file) {
  if (file.size() < kLengthBytes) {
    reject("it has ", file.size(), " bytes, too few for a safetensors file");
  }
  uint64_t length = 0;
  file.read(0, &length, kLengthBytes);
  if (std::cmp_greater(length, std::min(file.size() - kLengthBytes, kMaxHeaderBytes))) {
    reject("its header claims ", length, " bytes, but the file has ", file.size(),
           " and the limit is ", kMaxHeaderBytes, "; it is truncated, or no safetensors file");
  }
  const std::string text = file.read(kLengthBytes, static_cast<int64_t>(length));
  const int64_t data_start = kLengthBytes + std::ssize(text);
  return {safetensors::parse_header(text, file.size() - data_start), data_start};
}

}  // namespace

FileContents read_safetensors(const platform::InputFile& file, Device device,
                              const LoadOptions& options) {
  const Outline outline = read_header(file);
  const std::shared_ptr<std::byte> mapping = options.mmap && device.is_cpu() ? file.map() : nullptr;
  FileContents contents;
  for (const auto& [name, entry] : outline.header.entries) {
    const StoredArray& array = entry.array;
    const int64_t offset = outline.data_start + entry.offset;
    if (array.type == nullptr) {
      contents.left_out[name] = concat("it has the unsupported dtype ", in_quotes(entry.dtype),
                                       "; convert it with the program that wrote it");
    } else {
      const auto read = [&] { return read_or_map(file, mapping, offset, array, device, options); };
      contents.tensors.emplace_back(name, within("tensor " + in_quotes(name), read));
    }
  }
  return contents;
}

Metadata read_safetensors_metadata(const platform::InputFile& file) {
  return read_header(file).header.metadata;
}

void write_safetensors(const std::string& path, const TensorMap& tensors,
                       const Metadata& metadata) {
  NamedTensors ordered(tensors.begin(), tensors.end());
  // The widest dtypes come first, which leaves every tensor aligned.
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const auto& named) { return itemsize(named.second.dtype()); });
  safetensors::Header header{.entries = {}, .metadata = metadata};
  int64_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    const ElementType& type = element_type(tensor.dtype());
    header.entries[name] = {
        {&type, tensor.shape()}, std::string(type.safetensors_name), offset, stored_bytes(tensor)};
    offset += stored_bytes(tensor);
  }
  const std::string text = safetensors::format_header(header);
  const uint64_t length = text.size();

  platform::AtomicFile file("save", path);
  file.write(&length, kLengthBytes);
  file.write(text);
  for (const auto& [name, tensor] : ordered) file.write(HostBytes(tensor).view());
  file.commit();
}

}  // namespace tenfuse::io
