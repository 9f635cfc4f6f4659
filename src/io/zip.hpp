#pragma once

// Zip archives, by miniz, within tenfuse's limits.

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

// Or its macros would take the names of zlib's functions.
#define MINIZ_NO_ZLIB_COMPATIBLE_NAMES
#include <miniz/miniz.h>

#include "platform/atomic_file.hpp"
#include "platform/files.hpp"

namespace tenfuse::io::zip {

struct Member {
  std::string name;
  uint32_t index;
  bool is_deflated;
  int64_t bytes;
  uint64_t header_offset;
  uint64_t stored_bytes;
};

/// miniz's state. No exception may pass through miniz, so a callback's waits here.
struct Archive : mz_zip_archive {
  Archive() : mz_zip_archive{} {}
  Archive(const Archive&) = delete;
  Archive& operator=(const Archive&) = delete;
  ~Archive() { mz_zip_end(this); }

  /// Why the last call failed. Throws instead if the fault was the file's or the memory's.
  const char* failure(const char* op);

  std::exception_ptr thrown;
};

/// Throws FormatError.
class Reader {
 public:
  explicit Reader(const platform::InputFile& file);

  /// The files, without the folders. They do not overlap, and claim no more bytes than they can
  /// expand to.
  const std::vector<Member>& members() const { return members_; }

  void open(const Member& member);
  /// The next bytes of the open member.
  void read(void* data, int64_t bytes);
  /// Reads what is left of it, and verifies its checksum.
  void close();

 private:
  void check(bool succeeded);
  Member member_at(uint32_t index, uint64_t& entry_offset);

  const platform::InputFile& file_;
  Archive archive_;
  std::vector<Member> members_;
  std::unique_ptr<mz_zip_reader_extract_iter_state, decltype(&mz_zip_reader_extract_iter_free)>
      stream_{nullptr, mz_zip_reader_extract_iter_free};
  int64_t left_ = 0;
  uint64_t checksum_ = 0;
};

/// Writes no time stamp. Throws InvalidArgument.
class Writer {
 public:
  Writer(platform::AtomicFile& file, bool compress);

  /// A member that holds `head` and then `body`.
  void add(const std::string& name, std::string_view head, std::string_view body);
  void finish();

 private:
  void check(bool succeeded);

  platform::AtomicFile& file_;
  bool compress_;
  Archive archive_;
};

}  // namespace tenfuse::io::zip
