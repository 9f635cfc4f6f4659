#pragma once

// As much of the zip format as .npz needs: stored and deflated members, with 64-bit sizes. Each
// member has a header before its data. A directory of them all follows, and a record that finds it
// ends the file. A field too narrow for its value is all ones, and a "zip64" field has the value.

#include <zlib.h>

#include <initializer_list>
#include <string>
#include <vector>

#include "platform/atomic_file.hpp"
#include "platform/files.hpp"

namespace tenfuse::io::zip {

inline constexpr std::string_view kMemberMagic = "PK\3\4";
inline constexpr std::string_view kEntryMagic = "PK\1\2";
inline constexpr std::string_view kEndMagic = "PK\5\6";
inline constexpr std::string_view kEnd64Magic = "PK\6\6";
inline constexpr std::string_view kLocatorMagic = "PK\6\7";
inline constexpr int64_t kZip64Field = 1;
inline constexpr int64_t kSeeZip64 = 0xffffffff;
inline constexpr int64_t kStored = 0;
inline constexpr int64_t kDeflated = 8;
/// What is handed to zlib at a time, whose counts have 32 bits.
inline constexpr int64_t kChunkBytes = int64_t{1} << 18;

struct Member {
  std::string name;
  int64_t method = kStored;
  int64_t checksum = 0;
  int64_t bytes = 0;
  int64_t stored_bytes = 0;
  int64_t header_offset = 0;
  int64_t data_offset = 0;

  bool is_deflated() const { return method == kDeflated; }
};

/// The files of an archive, without its folders. They lie inside it, do not overlap, and claim no
/// more bytes than they can expand to. Throws FormatError.
std::vector<Member> list_members(const platform::InputFile& file);

/// Reads a member's `bytes` from first to last. Throws FormatError.
class MemberReader {
 public:
  MemberReader(const platform::InputFile& file, const Member& member);
  MemberReader(const MemberReader&) = delete;
  MemberReader& operator=(const MemberReader&) = delete;
  ~MemberReader();

  void read(void* data, int64_t bytes);
  /// Reads what is left, and verifies the checksum.
  void finish();

 private:
  int64_t read_stored(Bytef* data, int64_t bytes);
  int64_t read_deflated(Bytef* data, int64_t bytes);

  const platform::InputFile& file_;
  const Member& member_;
  int64_t consumed_ = 0;
  int64_t produced_ = 0;
  uLong checksum_ = 0;
  z_stream stream_{};
  std::vector<Bytef> input_;
};

/// Writes an archive in which every member has zip64 fields, and no time stamp.
class Writer {
 public:
  Writer(platform::AtomicFile& file, bool compress) : file_(file), compress_(compress) {}

  /// A member that holds `parts`, one after another. Throws InvalidArgument for a bad name.
  void add(const std::string& name, std::initializer_list<std::string_view> parts);
  void finish();

 private:
  platform::AtomicFile& file_;
  bool compress_;
  std::string directory_;
  int64_t count_ = 0;
};

}  // namespace tenfuse::io::zip
