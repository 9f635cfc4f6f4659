#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace tenfuse::platform {

/// A file that takes the place of `path` on `commit`, and leaves no trace otherwise. Every failure
/// throws InvalidArgument in the name of `op`.
class AtomicFile {
 public:
  AtomicFile(const char* op, const std::string& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(const void* data, size_t bytes);
  void write(std::string_view text) { write(text.data(), text.size()); }
  /// With `durable`, the data is on disk before the file is replaced.
  void commit(bool durable = true);

 private:
  [[noreturn]] void fail_with(int error) const;

  const char* op_;
  std::string path_;
  std::string target_;
  std::string temporary_;
  int descriptor_ = -1;
};

/// A regular file, open for reading. Every failure throws InvalidArgument in the name of `op`.
class InputFile {
 public:
  InputFile(const char* op, const std::string& path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  int64_t size() const { return size_; }
  void read(int64_t offset, void* data, int64_t bytes) const;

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
