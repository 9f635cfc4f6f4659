#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace tenfuse::platform {

/// A file that takes the place of `path` on `commit`, and leaves no trace otherwise. Every failure
/// throws InvalidArgument in the name of `op`.
///
/// Where the file system allows, it has no name while it is written, so it dies with its process.
/// Otherwise it has a hidden one, and the next writer of `path` removes what a killed one left.
class AtomicFile {
 public:
  AtomicFile(const char* op, const std::string& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  int64_t size() const { return size_; }
  void write(const void* data, size_t bytes) { write({static_cast<const char*>(data), bytes}); }
  void write(std::string_view bytes) { write_at(size_, bytes); }
  void write_at(int64_t offset, std::string_view bytes);
  /// With `durable`, the data is on disk before the file is replaced.
  void commit(bool durable = true);

 private:
  void take_temporary_name();
  [[noreturn]] void fail_with(int error) const;

  const char* op_;
  std::string path_;
  std::string target_;
  std::string temporary_;
  int descriptor_ = -1;
  int64_t size_ = 0;
};

/// Waits until no other thread or process holds one for `path`. It does nothing on a file system
/// that has no locks.
class WriterLock {
 public:
  explicit WriterLock(const std::string& path);
  WriterLock(const WriterLock&) = delete;
  WriterLock& operator=(const WriterLock&) = delete;
  ~WriterLock();

 private:
  std::string name_;
  int descriptor_ = -1;
};

}  // namespace tenfuse::platform
