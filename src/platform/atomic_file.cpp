// A writer holds a lock on its hidden file for as long as it lives, and only the holder of that
// lock removes or renames the file. So a hidden file that can be locked was left by a dead process.

#include "platform/atomic_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>

#include "core/fail.hpp"
#include "platform/files.hpp"

namespace tenfuse::platform {
namespace {

namespace fs = std::filesystem;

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

/// A hidden file beside `path`. The hash keeps its name short enough whatever that of `path`.
std::string hidden_name(const std::string& path, std::string_view ending) {
  const size_t hash = std::hash<std::string>()(fs::path(path).filename());
  return folder_of(path) / concat(".tenfuse-", std::hex, hash, ending);
}

std::string link_to(int descriptor) { return concat("/proc/self/fd/", descriptor); }

bool has_name(int descriptor, const std::string& name) {
  struct stat held {};
  struct stat named {};
  return ::fstat(descriptor, &held) == 0 && ::lstat(name.c_str(), &named) == 0 &&
         held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

bool lock(int descriptor, int flags = 0) {
  while (::flock(descriptor, LOCK_EX | flags) != 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

bool remove_if_abandoned(const std::string& name) {
  const int descriptor = ::open(name.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (descriptor < 0) return false;
  const bool removed =
      lock(descriptor, LOCK_NB) && has_name(descriptor, name) && ::unlink(name.c_str()) == 0;
  ::close(descriptor);
  return removed;
}

/// A locked file that has no name yet, or -1.
int open_nameless([[maybe_unused]] const fs::path& folder) {
#ifdef O_TMPFILE
  const int descriptor = ::open(folder.c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666);
  if (descriptor < 0) return -1;
  if (lock(descriptor) && ::access(link_to(descriptor).c_str(), F_OK) == 0) return descriptor;
  ::close(descriptor);
#endif
  return -1;
}

/// A new, locked file, or -1 and the reason in `errno`.
int create_named(const std::string& name) {
  const int descriptor = ::open(name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  // Until it is locked, another writer may take it for abandoned.
  if (descriptor < 0 || !lock(descriptor) || has_name(descriptor, name)) return descriptor;
  ::close(descriptor);
  errno = EEXIST;
  return -1;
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
  descriptor_ = open_nameless(folder_of(target_));
  if (descriptor_ < 0) take_temporary_name();
  if (replaces) ::fchmod(descriptor_, old.st_mode & 0777);
}

AtomicFile::~AtomicFile() {
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
  if (descriptor_ >= 0) ::close(descriptor_);
}

void AtomicFile::take_temporary_name() {
  for (int slot = 0;;) {
    std::string name = hidden_name(target_, concat('-', slot, ".tmp"));
    const bool taken = descriptor_ < 0 ? (descriptor_ = create_named(name)) >= 0
                                       : ::linkat(AT_FDCWD, link_to(descriptor_).c_str(), AT_FDCWD,
                                                  name.c_str(), AT_SYMLINK_FOLLOW) == 0;
    if (taken) {
      temporary_ = std::move(name);
      return;
    }
    if (errno != EEXIST) fail_with(errno);
    if (!remove_if_abandoned(name)) ++slot;
  }
}

void AtomicFile::write_at(int64_t offset, std::string_view bytes) {
  // macOS refuses to write 2 GiB at once.
  constexpr size_t kMostAtOnce = size_t{1} << 30;
  while (!bytes.empty()) {
    const ssize_t count =
        ::pwrite(descriptor_, bytes.data(), std::min(bytes.size(), kMostAtOnce), offset);
    if (count < 0 && errno != EINTR) fail_with(errno);
    if (count <= 0) continue;
    bytes.remove_prefix(count);
    offset += count;
  }
  size_ = std::max(size_, offset);
}

void AtomicFile::commit(bool durable) {
  if (durable && ::fsync(descriptor_) != 0) fail_with(errno);
  // A network file system may report a failed write only on closing. Closing a copy keeps the lock.
  if (const int copy = ::fcntl(descriptor_, F_DUPFD_CLOEXEC, 0); copy >= 0 && ::close(copy) != 0) {
    fail_with(errno);
  }
  if (temporary_.empty()) {
    take_temporary_name();
  } else if (!has_name(descriptor_, temporary_)) {
    temporary_.clear();
    fail<InvalidArgument>(op_, "cannot write ", path_, ": its temporary file was removed");
  }
  if (::rename(temporary_.c_str(), target_.c_str()) != 0) fail_with(errno);
  temporary_.clear();
  ::flock(descriptor_, LOCK_UN);
  if (!durable) return;
  // Not every file system can sync a folder, and the file is in place either way.
  if (const int folder = ::open(folder_of(target_).c_str(), O_RDONLY | O_CLOEXEC); folder >= 0) {
    ::fsync(folder);
    ::close(folder);
  }
}

void AtomicFile::fail_with(int error) const {
  fail<InvalidArgument>(op_, "cannot write ", path_.c_str(), ": ",
                        std::generic_category().message(error));
}

WriterLock::WriterLock(const std::string& path) : name_(hidden_name(path, ".lock")) {
  while (true) {
    descriptor_ =
        ::open(name_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0666);
    // The last holder removes the file, and a lock on a removed file excludes nobody.
    if (descriptor_ < 0 || !lock(descriptor_) || has_name(descriptor_, name_)) return;
    ::close(descriptor_);
  }
}

WriterLock::~WriterLock() {
  if (descriptor_ < 0) return;
  ::unlink(name_.c_str());
  // A child of `fork` may have a copy of the descriptor, so closing is not enough.
  ::flock(descriptor_, LOCK_UN);
  ::close(descriptor_);
}

}  // namespace tenfuse::platform
