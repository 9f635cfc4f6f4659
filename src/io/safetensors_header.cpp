#include "io/safetensors_header.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"

namespace tenfuse::safetensors {
namespace {

using nlohmann::json;

constexpr const char* kMetadataKey = "__metadata__";
// In the order of DType.
constexpr std::array<std::string_view, kAllDTypes.size()> kDTypeNames = {
    "F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2", "I64", "I32", "I8", "U8", "BOOL"};

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw FormatError(tenfuse::concat(parts...));  // The JSON library has a concat too.
}

/// Refuses a repeated name, which JSON would drop silently, and nesting that no header has. It is a
/// pass of its own because the parser's filter takes quadratic time in the number of tensors.
struct Inspector : json::json_sax_t {
  static constexpr int kMaxDepth = 8;

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(size_t /*size*/) override { return nest(1); }
  bool end_object() override { return nest(-1); }
  bool start_array(size_t /*size*/) override { return nest(1); }
  bool end_array() override { return nest(-1); }

  bool key(string_t& name) override {
    if (depth == 1 && !names.insert(name).second) reject("its header names ", json(name), " twice");
    return true;
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const json::exception& /*error*/) override {
    reject("its header is not valid JSON at byte ", position, "; is it a safetensors file?");
  }

  bool nest(int change) {
    if ((depth += change) > kMaxDepth) reject("its header is nested too deeply");
    return true;
  }

  int depth = 0;
  std::set<std::string> names;
};

std::vector<int64_t> parse_sizes(const json& name, const json& entry, const char* field) {
  const auto is_size = [](const json& value) {
    return value.is_number_unsigned() && std::in_range<int64_t>(value.get<uint64_t>());
  };
  const auto list = entry.find(field);
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    reject("the ", field, " of ", name, " is not a list of sizes");
  }
  return list->get<std::vector<int64_t>>();
}

Entry parse_entry(const json& name, const json& entry, int64_t data_bytes) {
  if (!entry.is_object() || !entry.contains("dtype") || !entry["dtype"].is_string()) {
    reject("the entry of ", name, " has no dtype");
  }
  const auto* dtype = std::ranges::find(kDTypeNames, entry["dtype"].get<std::string>());
  if (dtype == kDTypeNames.end()) reject(name, " has the unsupported dtype ", entry["dtype"]);
  const std::vector<int64_t> offsets = parse_sizes(name, entry, "data_offsets");
  if (offsets.size() != 2) reject("the data_offsets of ", name, " are not a pair");
  if (offsets[1] > data_bytes) {
    reject("it is truncated: ", name, " ends at byte ", offsets[1], " of ", data_bytes);
  }
  try {
    const Entry parsed{kAllDTypes[dtype - kDTypeNames.begin()], parse_sizes(name, entry, "shape"),
                       offsets[0]};
    if (parsed.bytes() != offsets[1] - offsets[0]) {
      reject(name, " is ", parsed.dtype, ' ', parsed.shape, ", which takes ", parsed.bytes(),
             " bytes, but its data_offsets give ", offsets[1] - offsets[0]);
    }
    return parsed;
  } catch (const InvalidArgument& error) {
    reject(name, " has a bad ", error.what());
  }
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
  for (const auto& [name, entry] : header.entries) ranges.emplace_back(entry.offset, entry.bytes());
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
    root[name] = {{"dtype", kDTypeNames.at(static_cast<size_t>(entry.dtype))},
                  {"shape", std::vector(entry.shape.begin(), entry.shape.end())},
                  {"data_offsets", {entry.offset, entry.offset + entry.bytes()}}};
  }
  if (!header.metadata.empty()) root[kMetadataKey] = header.metadata;
  std::string text;
  try {
    text = root.dump();
  } catch (const json::type_error&) {
    fail<InvalidArgument>("save", "names and metadata must be UTF-8");
  }
  text.resize(round_up(std::ssize(text), 8), ' ');
  if (std::ssize(text) > kMaxHeaderBytes) {
    fail<InvalidArgument>("save", "the header takes ", text.size(), " bytes; the limit is ",
                          kMaxHeaderBytes);
  }
  return text;
}

Header parse_header(std::string_view text, int64_t data_bytes) {
  Inspector inspector;
  json::sax_parse(text, &inspector);
  const json root = json::parse(text);
  if (!root.is_object()) reject("its header is not a JSON object");
  Header header;
  for (const auto& [name, value] : root.items()) {
    if (name == kMetadataKey) {
      header.metadata = parse_metadata(value);
    } else {
      header.entries.emplace(name, parse_entry(name, value, data_bytes));
    }
  }
  check_tiling(header, data_bytes);
  return header;
}

}  // namespace tenfuse::safetensors
