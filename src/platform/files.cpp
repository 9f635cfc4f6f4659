#include "platform/files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <system_error>

#include "core/fail.hpp"
#include "platform/environment.hpp"

namespace tenfuse::platform {
namespace {

/// Linux allows a process 65,530 mappings, and with none left it can neither allocate nor start a
/// thread.
constexpr int kMostMappedFiles = 16'384;
std::atomic<int> mapped_files = 0;

std::string reason(int error) { return std::generic_category().message(error); }

}  // namespace

std::string expand_home(const std::string& path) {
  const auto home = environment_variable("HOME");
  return home && path.starts_with("~/") ? *home + path.substr(1) : path;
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
  // macOS refuses to read 2 GiB at once.
  constexpr int64_t kMostAtOnce = int64_t{1} << 30;
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = ::pread(descriptor_, static_cast<char*>(data) + done,
                                  std::min(bytes - done, kMostAtOnce), offset + done);
    if (count == 0) fail<InvalidArgument>(op_, "cannot read ", path_, ": it ends early");
    if (count < 0 && errno != EINTR) {
      fail<InvalidArgument>(op_, "cannot read ", path_, ": ", reason(errno));
    }
    if (count > 0) done += count;
  }
}

std::string InputFile::read(int64_t offset, int64_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, text.data(), bytes);
  return text;
}

std::shared_ptr<std::byte> InputFile::map() const {
  if (mapped_files >= kMostMappedFiles) return nullptr;
  // Without MAP_NORESERVE, a file larger than memory would be refused in case all of it is written.
  void* start =
      ::mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor_, 0);
  if (start == MAP_FAILED) return nullptr;
  ++mapped_files;
  return {static_cast<std::byte*>(start), [size = size_](void* first) {
            ::munmap(first, size);
            --mapped_files;
          }};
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
