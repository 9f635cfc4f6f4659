#include "io/formats.hpp"

#include <algorithm>

#include "io/reject.hpp"

namespace tenfuse::io {
namespace {

using namespace std::string_view_literals;

/// Files that are often mistaken for weights, by their first bytes.
constexpr std::pair<std::string_view, std::string_view> kOthers[] = {
    {"version https://git-lfs", "a Git LFS pointer; fetch the data with git lfs pull"},
    {"<!", "a web page; download the file again"},
    {"<html", "a web page; download the file again"},
    {"tjgg", "a GGML file, which came before GGUF; convert it with llama.cpp"},
    {"\x89HDF", "an HDF5 file; use the model's .safetensors file"},
    {"\x1f\x8b\x08", "gzipped; decompress it first"}};

/// A length may start like any other format, but is short and has a brace after it.
bool starts_like_safetensors(std::string_view start) {
  return start.size() > 8 && start.substr(4, 5) == "\0\0\0\0{"sv;
}

bool starts_like_pickle(std::string_view start) {
  const bool is_binary = start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
  return is_binary || start.starts_with("(dp") || start.starts_with("}q") ||
         start.starts_with("ccollections\n") || start.starts_with("cnumpy");
}

bool starts_like_json(std::string_view start) {
  if (start.starts_with("\xef\xbb\xbf")) start.remove_prefix(3);
  const size_t first = start.find_first_not_of(" \t\r\n");
  return first != std::string_view::npos && start[first] == '{' &&
         start.find('\0') == std::string_view::npos;
}

}  // namespace

bool has_ending(std::string_view path, std::string_view ending) {
  const auto lower = [](char c) { return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c; };
  return path.size() >= ending.size() &&
         std::ranges::equal(path.substr(path.size() - ending.size()), ending, {}, lower);
}

Format format_by_name(const std::string& path) {
  if (has_ending(path, ".npy")) return Format::Npy;
  if (has_ending(path, ".npz")) return Format::Npz;
  if (has_ending(path, ".gguf")) return Format::Gguf;
  return has_ending(path, ".index.json") ? Format::Shards : Format::Safetensors;
}

Format format_by_content(const platform::InputFile& file) {
  const std::string start = file.read(0, std::min<int64_t>(file.size(), 64));
  if (start.empty()) reject("it is empty");
  if (starts_like_safetensors(start)) return Format::Safetensors;
  if (start.starts_with("\x93NUMPY")) return Format::Npy;
  if (start.starts_with("PK\3\4") || start.starts_with("PK\5\6")) return Format::Npz;
  if (start.starts_with("GGUF")) return Format::Gguf;
  if (starts_like_json(start)) return Format::Shards;
  if (starts_like_pickle(start)) reject("it is a Python pickle", kPickleAdvice);
  for (const auto& [magic, what] : kOthers) {
    if (start.starts_with(magic)) reject("it is ", what);
  }
  return format_by_name(file.path());
}

}  // namespace tenfuse::io
