#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

#include "io/reject.hpp"
#include "io/text.hpp"
#include "io/zip.hpp"

namespace tenfuse::io::zip {
namespace {

constexpr int64_t kMemberHeaderBytes = 30;
constexpr int64_t kEndBytes = 22;
constexpr int64_t kEnd64Bytes = 56;
constexpr int64_t kLocatorBytes = 20;
constexpr int64_t kLongestComment = 0xffff;

/// Takes little-endian fields off the front of a record.
class Fields {
 public:
  explicit Fields(std::string bytes) : bytes_(std::move(bytes)) {}

  bool has(int64_t count) const { return count <= std::ssize(bytes_) - position_; }

  std::string_view text(int64_t count) {
    if (!has(count)) reject("its zip directory is damaged: a record ends early");
    position_ += count;
    return std::string_view(bytes_).substr(position_ - count, count);
  }

  /// Small enough that sums of a few cannot overflow.
  int64_t number(int count) {
    uint64_t value = 0;
    std::memcpy(&value, text(count).data(), count);
    if (value >> 60 != 0) reject("its zip directory is damaged: it has a size of ", value);
    return static_cast<int64_t>(value);
  }

  void skip(int64_t count) { text(count); }

  void expect(std::string_view magic) {
    if (text(std::ssize(magic)) != magic) reject("its zip directory is damaged: no record starts");
  }

 private:
  std::string bytes_;
  int64_t position_ = 0;
};

Fields fields_at(const platform::InputFile& file, int64_t offset, int64_t bytes) {
  if (offset + bytes > file.size()) {
    reject("it is truncated: a zip record ends at byte ", offset + bytes, " of ", file.size());
  }
  return Fields(file.read(offset, bytes));
}

struct Directory {
  int64_t count;
  int64_t bytes;
  int64_t offset;
};

Directory find_directory(const platform::InputFile& file) {
  const int64_t tail_bytes = std::min(file.size(), kEndBytes + kLongestComment);
  const std::string tail = file.read(file.size() - tail_bytes, tail_bytes);
  const size_t found =
      tail_bytes < kEndBytes ? std::string::npos : tail.rfind(kEndMagic, tail_bytes - kEndBytes);
  if (found == std::string::npos) reject("it is truncated, or no zip archive: it has no directory");
  const int64_t end = file.size() - tail_bytes + static_cast<int64_t>(found);
  if (end >= kLocatorBytes) {
    Fields locator = fields_at(file, end - kLocatorBytes, kLocatorBytes);
    if (locator.text(4) == kLocatorMagic) {
      locator.skip(4);  // The disk.
      Fields record = fields_at(file, locator.number(8), kEnd64Bytes);
      record.expect(kEnd64Magic);
      record.skip(28);  // Its own size, two versions, two disks and this disk's count.
      return {record.number(8), record.number(8), record.number(8)};
    }
  }
  Fields record = fields_at(file, end, kEndBytes);
  record.skip(10);  // The magic, two disks and this disk's count.
  return {record.number(2), record.number(4), record.number(4)};
}

void apply_zip64(Fields extras, Member& member) {
  while (extras.has(4)) {
    const int64_t kind = extras.number(2);
    Fields values{std::string(extras.text(extras.number(2)))};
    if (kind != kZip64Field) continue;
    for (int64_t* field : {&member.bytes, &member.stored_bytes, &member.header_offset}) {
      if (*field == kSeeZip64) *field = values.number(8);
    }
  }
}

Member parse_entry(Fields& entry) {
  Member member;
  entry.expect(kEntryMagic);
  entry.skip(4);  // Two versions.
  const bool is_encrypted = (entry.number(2) & 1) != 0;
  member.method = entry.number(2);
  entry.skip(4);  // The time.
  member.checksum = entry.number(4);
  member.stored_bytes = entry.number(4);
  member.bytes = entry.number(4);
  const int64_t name_bytes = entry.number(2);
  const int64_t extra_bytes = entry.number(2);
  const int64_t comment_bytes = entry.number(2);
  entry.skip(8);  // The disk and the attributes.
  member.header_offset = entry.number(4);
  member.name = entry.text(name_bytes);
  apply_zip64(Fields(std::string(entry.text(extra_bytes))), member);
  entry.skip(comment_bytes);

  within("its member " + in_quotes(member.name), [&] {
    if (is_encrypted) reject("it is encrypted");
    if (member.method != kStored && !member.is_deflated()) {
      reject("it has compression method ", member.method, "; only none and deflate are supported");
    }
    if (member.is_deflated() ? member.bytes / kMaxExpansion > member.stored_bytes
                             : member.bytes != member.stored_bytes) {
      reject("it claims ", member.bytes, " bytes, which its ", member.stored_bytes, " cannot hold");
    }
  });
  return member;
}

int64_t find_data(const platform::InputFile& file, const Member& member) {
  Fields header =
      fields_at(file, member.header_offset, kMemberHeaderBytes + std::ssize(member.name));
  header.expect(kMemberMagic);
  header.skip(22);  // What the directory says too.
  const int64_t name_bytes = header.number(2);
  const int64_t extra_bytes = header.number(2);
  if (name_bytes != std::ssize(member.name) || header.text(name_bytes) != member.name) {
    reject("its zip directory is damaged: ", in_quotes(member.name), " is not where it says");
  }
  return member.header_offset + kMemberHeaderBytes + name_bytes + extra_bytes;
}

}  // namespace

std::vector<Member> list_members(const platform::InputFile& file) {
  const Directory directory = find_directory(file);
  if (directory.bytes > kMaxHeaderBytes) {
    reject("its zip directory claims ", directory.bytes, " bytes; the limit is ", kMaxHeaderBytes);
  }
  Fields entries = fields_at(file, directory.offset, directory.bytes);
  std::vector<Member> members;
  while (entries.has(1)) members.push_back(parse_entry(entries));
  if (std::ssize(members) != directory.count) {
    reject("its zip directory claims ", directory.count, " members, but lists ", members.size());
  }
  // Members that share their data could expand a small file without limit.
  std::ranges::sort(members, {}, &Member::header_offset);
  int64_t end = 0;
  for (Member& member : members) {
    member.data_offset = find_data(file, member);
    if (member.header_offset < end || member.data_offset + member.stored_bytes > directory.offset) {
      reject("its member ", in_quotes(member.name), " overlaps another, or the zip directory");
    }
    end = member.data_offset + member.stored_bytes;
  }
  std::erase_if(members, [](const Member& member) { return member.name.ends_with('/'); });
  return members;
}

MemberReader::MemberReader(const platform::InputFile& file, const Member& member)
    : file_(file), member_(member) {
  if (!member.is_deflated()) return;
  input_.resize(std::min(member.stored_bytes, kChunkBytes));
  if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
}

MemberReader::~MemberReader() {
  if (member_.is_deflated()) inflateEnd(&stream_);
}

void MemberReader::read(void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += kChunkBytes) {
    Bytef* chunk = static_cast<Bytef*>(data) + done;
    const int64_t count = std::min(bytes - done, kChunkBytes);
    if ((member_.is_deflated() ? read_deflated(chunk, count) : read_stored(chunk, count)) < count) {
      reject("it is truncated: it has less data than the zip directory says");
    }
    checksum_ = crc32_z(checksum_, chunk, count);
  }
  produced_ += bytes;
}

void MemberReader::finish() {
  std::vector<Bytef> rest(std::min(member_.bytes - produced_, kChunkBytes));
  while (produced_ < member_.bytes)
    read(rest.data(), std::min(member_.bytes - produced_, kChunkBytes));
  if (Bytef extra = 0; member_.is_deflated() && read_deflated(&extra, 1) > 0) {
    reject("it has more data than the zip directory says");
  }
  if (std::cmp_not_equal(checksum_, member_.checksum)) reject("its checksum is wrong");
}

int64_t MemberReader::read_stored(Bytef* data, int64_t bytes) {
  const int64_t count = std::min(bytes, member_.stored_bytes - consumed_);
  file_.read(member_.data_offset + consumed_, data, count);
  consumed_ += count;
  return count;
}

int64_t MemberReader::read_deflated(Bytef* data, int64_t bytes) {
  stream_.next_out = data;
  stream_.avail_out = static_cast<uInt>(bytes);
  while (stream_.avail_out > 0) {
    if (stream_.avail_in == 0) {
      stream_.next_in = input_.data();
      stream_.avail_in = static_cast<uInt>(read_stored(input_.data(), std::ssize(input_)));
    }
    const int status = inflate(&stream_, Z_NO_FLUSH);
    if (status == Z_STREAM_END) break;
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    if (status != Z_OK) reject("its compressed data is damaged");
  }
  return bytes - stream_.avail_out;
}

}  // namespace tenfuse::io::zip
