#include "io/safetensors_header.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/arithmetic.hpp"
#include "io/reject.hpp"
#include "io/text.hpp"

namespace tenfuse::io::safetensors {
namespace {

using nlohmann::json;

constexpr const char* kMetadataKey = "__metadata__";
constexpr int64_t kDataAlignment = 64;

std::vector<int64_t> parse_sizes(const json& entry, const char* field) {
  const auto is_size = [](const json& value) {
    return value.is_number_unsigned() && std::in_range<int64_t>(value.get<uint64_t>());
  };
  const auto list = entry.find(field);
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    reject("its ", field, " is not a list of sizes");
  }
  return list->get<std::vector<int64_t>>();
}

Entry parse_entry(const json& entry, int64_t data_bytes) {
  if (!entry.is_object() || !entry.contains("dtype") || !entry["dtype"].is_string()) {
    reject("it has no dtype");
  }
  const auto& dtype = entry["dtype"].get_ref<const std::string&>();
  const ElementType* type = find_element_type(&ElementType::safetensors_name, dtype);
  const std::vector<int64_t> offsets = parse_sizes(entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) reject("its data_offsets are not a range");
  if (offsets[1] > data_bytes) {
    reject("it is truncated: it ends at byte ", offsets[1], " of ", data_bytes);
  }
  const StoredArray array{type, checked_shape(parse_sizes(entry, "shape"))};
  const int64_t bytes = offsets[1] - offsets[0];
  if (type != nullptr && array.bytes() != bytes) {
    reject("it is ", dtype, ' ', array.shape, ", which takes ", array.bytes(),
           " bytes, but its data_offsets give ", bytes);
  }
  return {array, dtype, offsets[0], bytes};
}

Metadata parse_metadata(const json& metadata) {
  if (metadata.is_null()) return {};
  const auto is_string = [](const json& value) { return value.is_string(); };
  if (!metadata.is_object() || !std::all_of(metadata.begin(), metadata.end(), is_string)) {
    reject("its metadata is not a map of strings");
  }
  return metadata.get<Metadata>();
}

void check_tiling(const Header& header, int64_t data_bytes) {
  std::vector<std::pair<int64_t, int64_t>> ranges;
  ranges.reserve(header.entries.size());
  for (const auto& [name, entry] : header.entries) {
    ranges.emplace_back(entry.offset, entry.bytes);
  }
  std::ranges::sort(ranges);
  int64_t end = 0;
  for (const auto& [offset, bytes] : ranges) {
    if (offset != end) reject("its tensors overlap, or leave a gap, at byte ", end, " of the data");
    end += bytes;
  }
  if (end != data_bytes) reject("it has ", data_bytes - end, " bytes after its last tensor");
}

}  // namespace

std::string format_header(const Header& header) {
  json root = json::object();
  for (const auto& [name, entry] : header.entries) {
    if (name == kMetadataKey) fail<InvalidArgument>("save", "a tensor cannot be named ", name);
    const StoredArray& array = entry.array;
    root[name] = {{"dtype", entry.dtype},
                  {"shape", std::vector(array.shape.begin(), array.shape.end())},
                  {"data_offsets", {entry.offset, entry.offset + entry.bytes}}};
  }
  if (!header.metadata.empty()) root[kMetadataKey] = header.metadata;
  std::string text = format_json(root);
  text.resize(round_up(kLengthBytes + std::ssize(text), kDataAlignment) - kLengthBytes, ' ');
  return text;
}

Header parse_header(std::string_view text, int64_t data_bytes) {
  const json root = parse_json_object(text, "its safetensors header");
  Header header;
  for (const auto& item : root.items()) {
    if (item.key() == kMetadataKey) {
      header.metadata = parse_metadata(item.value());
    } else {
      header.entries.emplace(item.key(), within("tensor " + in_quotes(item.key()), [&] {
                               return parse_entry(item.value(), data_bytes);
                             }));
    }
  }
  check_tiling(header, data_bytes);
  return header;
}

}  // namespace tenfuse::io::safetensors
