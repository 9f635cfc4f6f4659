#include "cuda/runtime/disk_cache.hpp"

#include <filesystem>
#include <iomanip>
#include <optional>

#include "core/counters.hpp"
#include "core/fail.hpp"
#include "cuda/runtime/compiler.hpp"
#include "cuda/runtime/hash.hpp"
#include "platform/atomic_file.hpp"
#include "platform/files.hpp"

// An entry is a checksum of the rest, the whole key, and the cubin. The driver trusts a cubin, so
// it must never see a damaged one.

namespace tenfuse::cuda {
namespace {

constexpr const char* kOp = "kernel cache";
constexpr size_t kDigestLength = 16;
constexpr int64_t kLargestEntry = int64_t{64} << 20;

std::string digest(std::string_view bytes) {
  return concat(std::hex, std::setfill('0'), std::setw(kDigestLength), hash_bytes(bytes));
}

std::optional<std::string> read_entry(const std::string& path, const std::string& key) {
  std::string entry;
  try {
    const platform::InputFile file(kOp, path);
    if (file.size() > kLargestEntry) return std::nullopt;
    entry.resize(file.size());
    file.read(0, entry.data(), file.size());
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
  if (entry.size() < kDigestLength) return std::nullopt;
  const std::string_view rest = std::string_view(entry).substr(kDigestLength);
  if (!entry.starts_with(digest(rest)) || !rest.starts_with(key)) return std::nullopt;
  return std::string(rest.substr(key.size()));
}

void write_entry(const std::filesystem::path& path, const std::string& rest) {
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  try {
    platform::AtomicFile file(kOp, path);
    file.write(digest(rest) + rest);
    file.commit(/*durable=*/false);
  } catch (const InvalidArgument&) {
    // The next process compiles the kernel again.
  }
}

}  // namespace

std::string cached_cubin(const std::string& directory, const std::string& source,
                         const std::string& architecture, bool contracts) {
  const std::string key = concat(compiler_fingerprint(), " ", architecture,
                                 contracts ? "" : " uncontracted", "\n", source, '\0');
  const std::string path = concat(directory, "/cuda/", digest(key), ".kernel");
  if (!directory.empty()) {
    if (auto image = read_entry(path, key)) return std::move(*image);
  }
  std::string image = compile(source, architecture, contracts).image;
  ++counters.compiles;
  if (!directory.empty()) write_entry(path, key + image);
  return image;
}

}  // namespace tenfuse::cuda
