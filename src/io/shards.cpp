// An index is JSON: {"metadata": {"total_size": bytes}, "weight_map": {tensor: file}}, where each
// file is a safetensors file in the index's folder.
//
// Many files cannot be replaced in one step. So a save gives its shards names that no index in the
// folder uses, replaces the index, and only then removes the shards that none lists.

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>

#include "io/elements.hpp"
#include "io/formats.hpp"
#include "io/reject.hpp"
#include "io/text.hpp"

namespace tenfuse::io {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

struct Index {
  /// The names of each file's tensors.
  std::map<std::string, std::vector<std::string>> shards;
  Metadata metadata;
};

/// With no folder in it, it cannot lead outside, not even through a link to another folder.
bool is_plain_name(std::string_view name) {
  constexpr size_t kLongest = 255;
  return !name.empty() && name.size() <= kLongest && name != "." && name != ".." &&
         name.find_first_of(std::string_view("/\\\0", 3)) == std::string_view::npos;
}

Index read_index(const platform::InputFile& file) {
  if (file.size() > kMaxHeaderBytes) {
    reject("it has ", file.size(), " bytes; the limit for a shard index is ", kMaxHeaderBytes);
  }
  const json root = parse_json_object(file.read(0, file.size()), "the shard index");
  const auto weights = root.find("weight_map");
  if (weights == root.end() || !weights->is_object()) {
    reject("it is JSON, but has no weight_map as a shard index does");
  }
  Index index;
  for (const auto& [name, value] : weights->items()) {
    if (!value.is_string()) reject("its weight_map has no file name for ", in_quotes(name));
    const auto& shard = value.get_ref<const std::string&>();
    if (!is_plain_name(shard)) {
      reject("the shard ", in_quotes(shard),
             " may be outside the index's folder; it must be the plain name of a file there");
    }
    index.shards[shard].push_back(name);
  }
  if (const auto metadata = root.find("metadata");
      metadata != root.end() && metadata->is_object()) {
    for (const auto& [key, value] : metadata->items()) {
      if (value.is_string()) index.metadata[key] = value.get<std::string>();
    }
  }
  return index;
}

/// Nothing if it is absent or damaged.
std::optional<Index> index_at(const std::string& path) {
  if (std::error_code ignored; !fs::exists(path, ignored)) return std::nullopt;
  try {
    return read_index(platform::InputFile("load", path));
  } catch (const FormatError&) {
    return std::nullopt;
  }
}

FileContents read_listed(const Index& index, const fs::path& folder, Device device,
                         const LoadOptions& options) {
  FileContents contents;
  for (const auto& shard : index.shards) {
    const fs::path path = folder / shard.first;
    within("its shard " + in_quotes(shard.first), [&] {
      std::error_code unknown;
      if (fs::status(path, unknown).type() == fs::file_type::not_found) reject("it is missing");
      const platform::InputFile file("load", path);
      if (format_by_content(file) != Format::Safetensors) reject("it is no safetensors file");
      FileContents held = read_safetensors(file, device, options);
      const TensorMap tensors(held.tensors.begin(), held.tensors.end());
      for (const std::string& name : shard.second) {
        if (const auto found = tensors.find(name); found != tensors.end()) {
          contents.tensors.emplace_back(*found);
        } else if (!contents.left_out.insert(held.left_out.extract(name)).inserted) {
          reject("it lacks ", in_quotes(name), ", which the index lists");
        }
      }
    });
  }
  std::ranges::sort(contents.tensors, {}, &NamedTensors::value_type::first);
  return contents;
}

/// The shards of model.safetensors.index.json are model-00001-of-00003.safetensors and so on, and
/// in each later generation `g` model-00001-of-00003.g.safetensors.
class ShardNames {
 public:
  explicit ShardNames(const fs::path& index) : stem_(index.filename()) {
    stem_.resize(stem_.size() - kIndexEnding.size());
  }

  std::string name(int64_t number, int64_t count, int64_t generation) const {
    return tenfuse::concat(stem_, '-', std::setfill('0'), std::setw(5), number, "-of-",
                           std::setw(5), count, generation > 0 ? "." : "",
                           generation > 0 ? std::to_string(generation) : "", ".safetensors");
  }

  /// Nothing for another file's name.
  std::optional<int64_t> generation_of(std::string_view file) const {
    const char* next = file.data() + std::min(stem_.size(), file.size());
    const char* end = file.data() + file.size();
    const auto next_number = [&] {
      uint32_t value = 0;
      next = std::find_if(next, end, [](char c) { return c >= '0' && c <= '9'; });
      next = std::from_chars(next, end, value).ptr;
      return value;
    };
    const int64_t number = next_number();
    const int64_t count = next_number();
    const int64_t generation = next_number();
    if (file != name(number, count, generation)) return std::nullopt;
    return generation;
  }

 private:
  std::string stem_;
};

/// The shards of every index in `folder`. A copy may have any name, since `load` goes by content.
std::set<std::string> listed_in(const fs::path& folder) {
  std::set<std::string> listed;
  std::error_code error;
  for (fs::directory_iterator entry(folder.empty() ? "." : folder, error), end;
       !error && entry != end; entry.increment(error)) {
    if (std::error_code ignored; !entry->is_regular_file(ignored)) continue;
    try {
      const platform::InputFile file("save", entry->path());
      if (format_by_content(file) != Format::Shards) continue;
      const Index index = read_index(file);
      for (const auto& [shard, tensors] : index.shards) listed.insert(shard);
    } catch (const FormatError&) {
      continue;
    } catch (const Error&) {
      // An index that cannot be read may list any shard.
      std::error_code ignored;
      if (has_ending(entry->path().native(), kIndexEnding) && fs::exists(entry->path(), ignored))
        throw;
    }
  }
  if (error) {
    fail<InvalidArgument>("save", "cannot look for shard indexes in ", folder, ": ",
                          error.message());
  }
  return listed;
}

/// Removes the shards of earlier saves, finished or not, that are not among `kept`.
void remove_unlisted(const fs::path& folder, const ShardNames& names,
                     const std::set<std::string>& kept) {
  std::error_code error;
  for (fs::directory_iterator entry(folder.empty() ? "." : folder, error), end;
       !error && entry != end; entry.increment(error)) {
    const std::string file = entry->path().filename();
    std::error_code ignored;
    if (names.generation_of(file) && !kept.contains(file)) fs::remove(entry->path(), ignored);
  }
}

std::vector<TensorMap> split(const TensorMap& tensors, int64_t max_shard_bytes) {
  std::vector<TensorMap> shards;
  int64_t filled = 0;
  for (const auto& [name, tensor] : tensors) {
    if (shards.empty() || stored_bytes(tensor) > max_shard_bytes - filled) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().emplace(name, tensor);
    filled += stored_bytes(tensor);
  }
  return shards;
}

std::string format_index(const Index& index, const TensorMap& tensors) {
  int64_t total = 0;
  for (const auto& [name, tensor] : tensors) total += stored_bytes(tensor);
  json root = {{"metadata", {{"total_size", total}}}, {"weight_map", json::object()}};
  for (const auto& [key, value] : index.metadata) root["metadata"][key] = value;
  for (const auto& [file, names] : index.shards) {
    for (const std::string& name : names) root["weight_map"][name] = file;
  }
  return format_json(root, 2) + '\n';
}

}  // namespace

FileContents read_shards(const platform::InputFile& index, Device device,
                         const LoadOptions& options) {
  Index listed = read_index(index);
  while (true) {
    try {
      return read_listed(listed, fs::path(index.path()).parent_path(), device, options);
    } catch (const Error&) {
      // A save may have replaced the index, and removed these shards, since it was read.
      std::optional<Index> newer = index_at(index.path());
      if (!newer || newer->shards == listed.shards) throw;
      listed = std::move(*newer);
    }
  }
}

Metadata read_index_metadata(const platform::InputFile& index) {
  return read_index(index).metadata;
}

void check_index_path(const std::string& path) {
  if (!has_ending(path, kIndexEnding) || !is_plain_name(fs::path(path).filename().native())) {
    fail<InvalidArgument>("save", "cannot write ", path, ": name a shard index like model",
                          kIndexEnding);
  }
  if (std::error_code ignored; fs::is_symlink(path, ignored)) {
    fail<InvalidArgument>("save", "cannot write ", path,
                          ": it is a link, and an index must lie beside its shards");
  }
}

void write_shards(const std::string& path, const TensorMap& tensors, const Metadata& metadata,
                  int64_t max_shard_bytes) {
  check_index_path(path);
  platform::AtomicFile file("save", path);
  const platform::WriterLock lock(path);
  const fs::path folder = fs::path(path).parent_path();
  const ShardNames names(path);
  const std::set<std::string> in_use = listed_in(folder);
  if (index_at(path)) remove_unlisted(folder, names, in_use);
  int64_t generation = 0;
  for (const std::string& shard : in_use) {
    generation = std::max(generation, names.generation_of(shard).value_or(-1) + 1);
  }

  const std::vector<TensorMap> shards = split(tensors, max_shard_bytes);
  Index index{.shards = {}, .metadata = metadata};
  try {
    for (int64_t i = 0; i < std::ssize(shards); ++i) {
      const std::string shard = names.name(i + 1, std::ssize(shards), generation);
      write_safetensors(folder / shard, shards[i], metadata);
      for (const auto& [name, tensor] : shards[i]) index.shards[shard].push_back(name);
    }
    file.write(format_index(index, tensors));
    file.commit();
  } catch (...) {
    std::error_code ignored;
    for (const auto& [shard, listed] : index.shards) fs::remove(folder / shard, ignored);
    throw;
  }
  remove_unlisted(folder, names, listed_in(folder));
}

}  // namespace tenfuse::io
