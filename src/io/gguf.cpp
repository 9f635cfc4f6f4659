#include <algorithm>
#include <filesystem>
#include <iomanip>
#include <optional>
#include <set>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/block_layout.hpp"
#include "io/elements.hpp"
#include "io/formats.hpp"
#include "io/gguf_header.hpp"
#include "io/reject.hpp"
#include "io/text.hpp"
#include "tenfuse/quantized.hpp"

namespace tenfuse::io {
namespace {

/// By their names in safetensors.
constexpr std::pair<uint32_t, std::string_view> kPlainTypes[] = {
    {0, "F32"},  {1, "F16"},  {24, "I8"},  {25, "I16"},
    {26, "I32"}, {27, "I64"}, {28, "F64"}, {30, "BF16"}};

constexpr std::pair<uint32_t, std::string_view> kLackingTypes[] = {
    {3, "q4_1"},   {7, "q5_1"},    {9, "q8_1"},     {10, "q2_k"},   {11, "q3_k"},
    {13, "q5_k"},  {15, "q8_k"},   {16, "iq2_xxs"}, {17, "iq2_xs"}, {18, "iq3_xxs"},
    {19, "iq1_s"}, {20, "iq4_nl"}, {21, "iq3_s"},   {22, "iq2_s"},  {23, "iq4_xs"},
    {29, "iq1_m"}, {34, "tq1_0"},  {35, "tq2_0"},   {40, "nvfp4"}};

constexpr const char* kSplitCount = "split.count";
constexpr const char* kSplitKeys[] = {"split.no", kSplitCount, "split.tensors.count"};

template <class Table>
std::optional<std::string_view> name_in(const Table& table, uint32_t type) {
  for (const auto& [number, name] : table) {
    if (number == type) return name;
  }
  return std::nullopt;
}

/// An entry's bytes as an array, and the format of its blocks if it has any.
struct Stored {
  StoredArray array;
  std::optional<QuantFormat> format{};
};

/// Throws UnsupportedEntry.
Stored stored_as(const gguf::Entry& entry) {
  if (const auto name = name_in(kPlainTypes, entry.type))
    return {{find_element_type(&ElementType::safetensors_name, *name), entry.shape}};
  for (const QuantFormat format : kAllQuantFormats) {
    const BlockLayout& layout = layout_of(format);
    if (layout.gguf_type != entry.type) continue;
    Shape shape = entry.shape;
    if (shape.empty() || shape[-1] % layout.size != 0)
      reject("it is ", shape, ", and ", layout.name, " has blocks of ", layout.size);
    shape[-1] = shape[-1] / layout.size * layout.bytes;
    return {{&element_type(DType::UInt8), checked_shape({shape.begin(), shape.end()})}, format};
  }
  const auto name = name_in(kLackingTypes, entry.type);
  throw UnsupportedEntry(concat("it has the unsupported type ",
                                name ? std::string(*name) : concat("number ", entry.type),
                                "; quantize the model as Q4_K_M, Q6_K, Q8_0 or Q4_0"));
}

/// Reads the tensors of one file.
class Part {
 public:
  Part(const platform::InputFile& file, Device device, const LoadOptions& options)
      : file_(file),
        device_(device),
        options_(options),
        mapping_(options.mmap && device.is_cpu() ? file.map() : nullptr) {}

  void read_into(FileContents& contents, const gguf::Header& header) {
    unread_ = std::max<int64_t>(file_.size() - header.bytes, 0);
    const int64_t data_bytes = unread_;
    for (const gguf::Entry& entry : header.entries) {
      within("tensor " + in_quotes(entry.name), [&] {
        try {
          contents.tensors.emplace_back(entry.name, read(entry, header.bytes, data_bytes));
        } catch (const UnsupportedEntry& error) {
          contents.left_out[entry.name] = error.what();
        }
      });
    }
  }

 private:
  Tensor read(const gguf::Entry& entry, int64_t data_start, int64_t data_bytes) {
    const auto [array, format] = stored_as(entry);
    const int64_t bytes = array.bytes();
    if (bytes > 0 && (bytes > data_bytes || std::cmp_greater(entry.offset, data_bytes - bytes)))
      reject("it lies past the end of the file, which is truncated");
    // Otherwise a small file could name the same bytes until memory runs out.
    if ((unread_ -= bytes) < 0) reject("it overlaps another tensor");
    const int64_t offset = bytes > 0 ? data_start + static_cast<int64_t>(entry.offset) : 0;
    const Tensor values = read_or_map(file_, mapping_, offset, array, device_, options_);
    return format ? QuantizedTensor(values, *format) : values;
  }

  const platform::InputFile& file_;
  Device device_;
  const LoadOptions& options_;
  std::shared_ptr<std::byte> mapping_;
  int64_t unread_ = 0;
};

std::optional<int64_t> integer_at(const GgufMetadata& metadata, const char* key) {
  const auto found = metadata.find(key);
  if (found == metadata.end()) return std::nullopt;
  const auto as_integer = [&]<class T>(const T& value) -> int64_t {
    if constexpr (std::is_integral_v<T>) return static_cast<int64_t>(value);
    reject(key, " is no integer");
  };
  return std::visit(as_integer, static_cast<const GgufValue::variant&>(found->second));
}

/// Calls `visit(file, header)` for the first `most` files of the model that `given` is a part of.
template <class Visit>
void for_each_part(const platform::InputFile& given, int64_t most, const Visit& visit) {
  gguf::Header header = gguf::read_header(given);
  const int64_t count = integer_at(header.metadata, kSplitCount).value_or(1);
  if (count <= 1) return visit(given, header);
  const auto ending = [&](int64_t index) {
    return concat('-', std::setfill('0'), std::setw(5), index + 1, "-of-", std::setw(5), count);
  };
  const std::string& path = given.path();
  const int64_t own = integer_at(header.metadata, "split.no").value_or(0);
  const size_t place = own >= 0 && own < count ? path.rfind(ending(own)) : std::string::npos;
  if (place == std::string::npos) {
    reject("it is one of ", count, " files, and its name does not say which, as in model",
           ending(0), ".gguf");
  }
  for (int64_t index = 0; index < std::min(count, most); ++index) {
    const std::string name = std::string(path).replace(place, ending(own).size(), ending(index));
    if (std::error_code error; !std::filesystem::exists(name, error))
      reject("its part ", name, " is missing");
    const platform::InputFile file("load", name);
    within("its part " + name, [&] {
      header = gguf::read_header(file);
      if (integer_at(header.metadata, "split.no") != index ||
          integer_at(header.metadata, kSplitCount) != count)
        reject("it is not file ", index + 1, " of ", count);
      visit(file, header);
    });
  }
}

GgufMetadata without_split_keys(GgufMetadata metadata) {
  for (const char* key : kSplitKeys) metadata.erase(key);
  return metadata;
}

uint32_t type_of(const std::string& path, const std::string& name, const Tensor& tensor) {
  if (is_quantized(tensor)) return layout_of(QuantizedTensor(tensor).format()).gguf_type;
  for (const auto& [number, own] : kPlainTypes) {
    if (own == element_type(tensor.dtype()).safetensors_name) return number;
  }
  fail<DTypeMismatch>("save", "cannot write ", path, ": GGUF has no ", tensor.dtype(),
                      ", the dtype of ", in_quotes(name), "; convert it, or use .safetensors");
}

}  // namespace

GgufContents read_gguf(const platform::InputFile& file, Device device, const LoadOptions& options) {
  GgufContents contents;
  std::set<std::string> names;
  std::optional<GgufMetadata> first;
  for_each_part(file, INT64_MAX, [&](const platform::InputFile& part, gguf::Header& header) {
    for (const gguf::Entry& entry : header.entries) {
      if (!names.insert(entry.name).second) reject("two tensors are named ", in_quotes(entry.name));
    }
    Part(part, device, options).read_into(contents, header);
    if (!first) first = std::move(header.metadata);
  });
  contents.metadata = std::move(first).value_or(GgufMetadata());
  const int64_t count = std::ssize(names);
  if (const auto claimed = integer_at(contents.metadata, "split.tensors.count");
      claimed.value_or(count) != count)
    reject("its files have ", count, " tensors, and should have ", claimed.value_or(0));
  contents.metadata = without_split_keys(std::move(contents.metadata));
  return contents;
}

GgufMetadata read_gguf_metadata(const platform::InputFile& file) {
  GgufMetadata metadata;
  for_each_part(file, 1, [&](const platform::InputFile& /*part*/, gguf::Header& header) {
    metadata = without_split_keys(std::move(header.metadata));
  });
  return metadata;
}

void write_gguf(const std::string& path, const NamedTensors& tensors,
                const GgufMetadata& metadata) {
  gguf::Header header{without_split_keys(metadata), {}};
  std::vector<Tensor> stored;
  std::string text;
  int64_t alignment = 0;
  try {
    alignment = gguf::alignment_of(metadata);
    uint64_t offset = 0;
    for (const auto& [name, tensor] : tensors) {
      if (is_quantized(tensor) && QuantizedTensor(tensor).is_transposed())
        reject(in_quotes(name), " is the transpose of a quantized tensor; save that instead");
      header.entries.push_back({name, tensor.shape(), type_of(path, name, tensor), offset});
      stored.push_back(is_quantized(tensor) ? QuantizedTensor(tensor).blocks() : tensor);
      offset += round_up(stored_bytes(stored.back()), alignment);
    }
    text = gguf::format_header(header);
  } catch (const FormatError& error) {
    fail<InvalidArgument>("save", "cannot write ", path, ": ", error.what());
  }
  platform::AtomicFile file("save", path);
  file.write(text);
  for (const Tensor& tensor : stored) {
    file.write(HostBytes(tensor).view());
    file.write(std::string(round_up(file.size(), alignment) - file.size(), '\0'));
  }
  file.commit();
}

}  // namespace tenfuse::io
