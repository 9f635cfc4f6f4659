#include <algorithm>
#include <memory>

#include "io/reject.hpp"
#include "io/text.hpp"
#include "io/zip.hpp"

namespace tenfuse::io::zip {
namespace {

constexpr int64_t kZip64Version = 45;
constexpr int64_t kMadeOnUnix = 3 << 8;
constexpr int64_t kPermissions = int64_t{0100644} << 16;
constexpr int64_t kUtf8Flag = 1 << 11;
constexpr int64_t kFirstDayOf1980 = 1 << 5 | 1;
constexpr int64_t kLargestShort = 0xffff;

struct Field {
  int bytes;
  int64_t value;
};

std::string pack(std::initializer_list<Field> fields) {
  std::string record;
  for (const Field& field : fields) {
    record.append(reinterpret_cast<const char*>(&field.value), field.bytes);
  }
  return record;
}

/// What a member's header and its entry in the directory have in common.
std::string description(const Member& member, const std::string& extras) {
  return pack({{2, kZip64Version}, {2, kUtf8Flag}, {2, member.method}}) +
         pack({{2, 0}, {2, kFirstDayOf1980}, {4, member.checksum}}) +
         pack({{4, kSeeZip64}, {4, kSeeZip64}}) +
         pack({{2, std::ssize(member.name)}, {2, std::ssize(extras)}});
}

std::string member_header(const Member& member) {
  const std::string sizes =
      pack({{2, kZip64Field}, {2, 16}, {8, member.bytes}, {8, member.stored_bytes}});
  return concat(kMemberMagic, description(member, sizes), member.name, sizes);
}

std::string directory_entry(const Member& member) {
  const std::string sizes = pack({{2, kZip64Field}, {2, 24}}) +
                            pack({{8, member.bytes}, {8, member.stored_bytes}}) +
                            pack({{8, member.header_offset}});
  const std::string no_comment_disk_or_flags = pack({{2, 0}, {2, 0}, {2, 0}});
  return concat(kEntryMagic, pack({{2, kMadeOnUnix | kZip64Version}}), description(member, sizes),
                no_comment_disk_or_flags, pack({{4, kPermissions}, {4, kSeeZip64}}), member.name,
                sizes);
}

void write_deflated(platform::AtomicFile& file, std::initializer_list<std::string_view> parts) {
  constexpr int kMemoryLevel = 8;
  z_stream stream{};
  if (deflateInit2(&stream, Z_DEFAULT_COMPRESSION, Z_DEFLATED, -MAX_WBITS, kMemoryLevel,
                   Z_DEFAULT_STRATEGY) != Z_OK) {
    fail<OutOfMemory>("save", "there is no memory to compress in");
  }
  const std::unique_ptr<z_stream, int (*)(z_stream*)> ender(&stream, deflateEnd);
  const auto output = std::make_unique_for_overwrite<Bytef[]>(kChunkBytes);
  const auto feed = [&](std::string_view chunk, int flush) {
    stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(chunk.data()));
    stream.avail_in = static_cast<uInt>(chunk.size());
    do {
      stream.next_out = output.get();
      stream.avail_out = kChunkBytes;
      deflate(&stream, flush);
      file.write(output.get(), kChunkBytes - stream.avail_out);
    } while (stream.avail_out == 0);
  };
  for (const std::string_view part : parts) {
    for (size_t done = 0; done < part.size(); done += kChunkBytes) {
      feed(part.substr(done, kChunkBytes), Z_NO_FLUSH);
    }
  }
  feed({}, Z_FINISH);
}

}  // namespace

void Writer::add(const std::string& name, std::initializer_list<std::string_view> parts) {
  if (std::ssize(name) > kLargestShort || !is_utf8(name) || name.find('\0') != std::string::npos) {
    fail<InvalidArgument>("save", "the name ", in_quotes(name), " must be UTF-8 of at most ",
                          kLargestShort, " bytes, none of them zero");
  }
  Member member{
      .name = name, .method = compress_ ? kDeflated : kStored, .header_offset = file_.size()};
  for (const std::string_view part : parts) {
    if (part.empty()) continue;  // Given a null pointer, zlib would start the checksum again.
    member.bytes += std::ssize(part);
    member.checksum = static_cast<int64_t>(
        crc32_z(member.checksum, reinterpret_cast<const Bytef*>(part.data()), part.size()));
  }
  file_.write(member_header(member));
  member.data_offset = file_.size();
  if (compress_) {
    write_deflated(file_, parts);
  } else {
    for (const std::string_view part : parts) file_.write(part);
  }
  member.stored_bytes = file_.size() - member.data_offset;
  file_.write_at(member.header_offset, member_header(member));
  directory_ += directory_entry(member);
  ++count_;
  if (std::ssize(directory_) > kMaxHeaderBytes) {
    fail<InvalidArgument>("save", "the list of tensors takes more than ", kMaxHeaderBytes,
                          " bytes");
  }
}

void Writer::finish() {
  const int64_t offset = file_.size();
  const int64_t bytes = std::ssize(directory_);
  const std::string first_disk = pack({{4, 0}});
  file_.write(directory_);
  // NumPy knows an empty archive only by a plain end record at its start.
  if (count_ > 0) {
    file_.write(concat(kEnd64Magic, pack({{8, 44}, {2, kZip64Version}, {2, kZip64Version}}),
                       first_disk, first_disk,
                       pack({{8, count_}, {8, count_}, {8, bytes}, {8, offset}})));
    file_.write(concat(kLocatorMagic, first_disk, pack({{8, offset + bytes}, {4, 1}})));
  }
  const int64_t count = std::min(count_, kLargestShort);
  file_.write(
      concat(kEndMagic, first_disk,
             pack({{2, count}, {2, count}, {4, bytes}, {4, std::min(offset, kSeeZip64)}, {2, 0}})));
}

}  // namespace tenfuse::io::zip
