#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace tenfuse::platform {

/// Whether the system would take all of `path` for a name.
inline bool is_valid_path(const std::string& path) {
  return !path.empty() && path.find('\0') == std::string::npos;
}

/// `path`, with the home folder in place of a leading "~/".
std::string expand_home(const std::string& path);

/// A regular file, open for reading. Every failure throws InvalidArgument in the name of `op`.
class InputFile {
 public:
  InputFile(const char* op, const std::string& path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }
  void read(int64_t offset, void* data, int64_t bytes) const;
  std::string read(int64_t offset, int64_t bytes) const;
  /// The whole file in memory that is read on first use and copied on write, so a write never
  /// reaches the file. It may outlive this object. Null if the system cannot map the file, or too
  /// many are mapped already.
  std::shared_ptr<std::byte> map() const;

 private:
  const char* op_;
  std::string path_;
  int descriptor_ = -1;
  int64_t size_ = 0;
};

/// `TENFUSE_CACHE_DIR`, else "tenfuse" in the user's cache folder; empty if there is no home. It
/// may not exist yet.
std::string cache_directory();

}  // namespace tenfuse::platform
