#include "platform/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>

#include "core/fail.hpp"
#include "platform/environment.hpp"

namespace tenfuse::platform {
namespace {

namespace fs = std::filesystem;

std::string reason(int error) { return std::generic_category().message(error); }

bool is_valid_path(const std::string& path) {
  return !path.empty() && path.find('\0') == std::string::npos;
}

fs::path folder_of(const std::string& path) {
  const fs::path parent = fs::path(path).parent_path();
  return parent.empty() ? "." : parent;
}

/// Where a chain of links ends, which need not exist yet.
fs::path follow_links(const fs::path& path) {
  std::error_code is_no_link;
  const fs::path next = fs::read_symlink(path, is_no_link);
  return is_no_link ? path : follow_links(folder_of(path) / next);
}

}  // namespace

AtomicFile::AtomicFile(const char* op, const std::string& path) : op_(op), path_(path) {
  if (!is_valid_path(path)) fail_with(ENOENT);
  struct stat old {};
  const bool replaces = ::stat(path.c_str(), &old) == 0;
  if (replaces) {
    if (S_ISDIR(old.st_mode)) fail_with(EISDIR);
    if (!S_ISREG(old.st_mode))
      fail<InvalidArgument>(op, "cannot write ", path, ": not a regular file");
    if (::access(path.c_str(), W_OK) != 0) fail_with(errno);
  } else if (errno != ENOENT) {
    fail_with(errno);
  }
  // Through a symbolic link, it is the file that is written. `stat` has ruled out a loop.
  target_ = follow_links(path);
  static std::atomic<uint64_t> serial = 0;
  do {
    temporary_ = folder_of(target_) / concat(".tenfuse-", ::getpid(), '-', serial++, ".tmp");
    descriptor_ = ::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  } while (descriptor_ < 0 && errno == EEXIST);
  if (descriptor_ < 0) fail_with(errno);
  if (replaces) ::fchmod(descriptor_, old.st_mode & 0777);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void AtomicFile::write(const void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = ::write(descriptor_, static_cast<const char*>(data) + done, bytes - done);
    if (count < 0 && errno != EINTR) fail_with(errno);
    if (count > 0) done += static_cast<size_t>(count);
  }
}

void AtomicFile::commit(bool durable) {
  if (durable && ::fsync(descriptor_) != 0) fail_with(errno);
  if (::close(std::exchange(descriptor_, -1)) != 0) fail_with(errno);
  if (::rename(temporary_.c_str(), target_.c_str()) != 0) fail_with(errno);
  temporary_.clear();
  if (!durable) return;
  // Not every file system can sync a folder, and the file is in place either way.
  if (const int folder = ::open(folder_of(target_).c_str(), O_RDONLY | O_CLOEXEC); folder >= 0) {
    ::fsync(folder);
    ::close(folder);
  }
}

void AtomicFile::fail_with(int error) const {
  fail<InvalidArgument>(op_, "cannot write ", path_.c_str(), ": ", reason(error));
}

InputFile::InputFile(const char* op, const std::string& path) : op_(op), path_(path) {
  if (!is_valid_path(path))
    fail<InvalidArgument>(op, "cannot open ", path.c_str(), ": ", reason(ENOENT));
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  descriptor_ = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor_ < 0) fail<InvalidArgument>(op, "cannot open ", path, ": ", reason(errno));
  struct stat status {};
  if (::fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor_);
    fail<InvalidArgument>(op, "cannot open ", path, ": not a regular file");
  }
  size_ = status.st_size;
}

InputFile::~InputFile() { ::close(descriptor_); }

void InputFile::read(int64_t offset, void* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = ::pread(descriptor_, static_cast<char*>(data) + done,
                                  static_cast<size_t>(bytes - done), offset + done);
    if (count == 0) fail<InvalidArgument>(op_, "cannot read ", path_, ": it ends early");
    if (count < 0 && errno != EINTR) {
      fail<InvalidArgument>(op_, "cannot read ", path_, ": ", reason(errno));
    }
    if (count > 0) done += count;
  }
}

std::string cache_directory() {
  if (const auto chosen = environment_variable("TENFUSE_CACHE_DIR")) return *chosen;
  const auto home = environment_variable("HOME");
#ifdef __APPLE__
  return home ? *home + "/Library/Caches/tenfuse" : "";
#else
  if (const auto cache = environment_variable("XDG_CACHE_HOME")) return *cache + "/tenfuse";
  return home ? *home + "/.cache/tenfuse" : "";
#endif
}

}  // namespace tenfuse::platform
