#include "io/zip.hpp"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <utility>

#include "io/reject.hpp"
#include "io/text.hpp"

namespace tenfuse::io::zip {
namespace {

// What stands before the name, in a member's header and in its entry in the directory.
constexpr int64_t kMemberHeaderBytes = 30;
constexpr int64_t kEntryBytes = 46;
constexpr int64_t kLongestName = 0xffff;
/// So little that it is still in the cache for the checksum.
constexpr int64_t kChunkBytes = int64_t{1} << 18;

template <class Transfer>
size_t callback(Archive& archive, size_t bytes, const Transfer& transfer) noexcept {
  try {
    transfer();
    return bytes;
  } catch (...) {
    archive.thrown = std::current_exception();
    return 0;
  }
}

}  // namespace

const char* Archive::failure(const char* op) {
  if (thrown) std::rethrow_exception(thrown);
  if (m_last_error == MZ_ZIP_ALLOC_FAILED) fail<OutOfMemory>(op, "there is no memory for zip");
  // A stream that ends early or cannot be inflated sets no error.
  return mz_zip_get_error_string(m_last_error == MZ_ZIP_NO_ERROR ? MZ_ZIP_DECOMPRESSION_FAILED
                                                                 : m_last_error);
}

Reader::Reader(const platform::InputFile& file) : file_(file) {
  archive_.m_pIO_opaque = this;
  archive_.m_pRead = [](void* opaque, mz_uint64 offset, void* data, size_t bytes) {
    auto& self = *static_cast<Reader*>(opaque);
    return callback(self.archive_, bytes, [&] {
      // Only the directory is read in one piece.
      if (bytes > kMaxHeaderBytes) {
        reject("its zip directory claims ", bytes, " bytes; the limit is ", kMaxHeaderBytes);
      }
      const auto size = static_cast<uint64_t>(self.file_.size());
      if (offset > size || bytes > size - offset) reject("it is truncated");
      self.file_.read(static_cast<int64_t>(offset), data, static_cast<int64_t>(bytes));
    });
  };
  check(mz_zip_reader_init(&archive_, file.size(), MZ_ZIP_FLAG_DO_NOT_SORT_CENTRAL_DIRECTORY));

  const uint64_t directory = archive_.m_central_directory_file_ofs;
  uint64_t entry = directory;
  for (uint32_t i = 0; i < archive_.m_total_files; ++i) members_.push_back(member_at(i, entry));
  // miniz trusts the count, and would leave the rest out in silence.
  if (file.read(static_cast<int64_t>(entry), 4) == "PK\1\2" ||
      (members_.empty() && file.read(0, 4) == "PK\3\4")) {
    reject("its zip directory claims ", members_.size(), " members, but lists more");
  }

  // Members that share their data could expand a small file without limit.
  std::ranges::sort(members_, {}, &Member::header_offset);
  uint64_t end = 0;
  for (const Member& member : members_) {
    const uint64_t start = member.header_offset;
    const uint64_t earlier_end =
        std::exchange(end, start + kMemberHeaderBytes + member.name.size() + member.stored_bytes);
    if (start < earlier_end || std::max({start, member.stored_bytes, end}) > directory) {
      reject("its member ", in_quotes(member.name), " overlaps another, or the zip directory");
    }
    // No checksum covers a name, but the archive has it twice.
    const int64_t name = static_cast<int64_t>(start) + kMemberHeaderBytes;
    uint16_t length = 0;
    file.read(name - 4, &length, sizeof length);
    if (length != member.name.size() || file.read(name, length) != member.name) {
      reject("its zip directory is damaged: ", in_quotes(member.name), " is not where it says");
    }
  }
  std::erase_if(members_, [](const Member& member) { return member.name.ends_with('/'); });
}

Member Reader::member_at(uint32_t index, uint64_t& entry_offset) {
  mz_zip_archive_file_stat entry;
  check(mz_zip_reader_file_stat(&archive_, index, &entry));
  // Of the name, which `entry` cuts short, the extra fields and the comment.
  std::array<uint16_t, 3> lengths{};
  file_.read(static_cast<int64_t>(entry_offset) + 28, lengths.data(), sizeof lengths);
  const std::string name = file_.read(static_cast<int64_t>(entry_offset) + kEntryBytes, lengths[0]);
  entry_offset += kEntryBytes + lengths[0] + lengths[1] + lengths[2];

  const bool is_deflated = entry.m_method == MZ_DEFLATED;
  within("its member " + in_quotes(name), [&] {
    if (entry.m_is_encrypted) reject("it is encrypted");
    if (entry.m_method != 0 && !is_deflated) {
      reject("it has compression method ", entry.m_method, "; only none and deflate are supported");
    }
    if (is_deflated ? entry.m_uncomp_size / kMaxExpansion > entry.m_comp_size
                    : entry.m_uncomp_size != entry.m_comp_size) {
      reject("it claims ", entry.m_uncomp_size, " bytes, which its ", entry.m_comp_size,
             " cannot hold");
    }
  });
  const auto bytes = static_cast<int64_t>(entry.m_uncomp_size);
  return {name, index, is_deflated, bytes, entry.m_local_header_ofs, entry.m_comp_size};
}

void Reader::check(bool succeeded) {
  if (!succeeded) reject("it is a truncated or damaged zip archive: ", archive_.failure("load"));
}

void Reader::open(const Member& member) {
  // Read raw, a stored member is spared miniz's checksum, which is far slower than zlib's.
  const mz_uint flags = member.is_deflated ? 0 : MZ_ZIP_FLAG_COMPRESSED_DATA;
  stream_.reset(mz_zip_reader_extract_iter_new(&archive_, member.index, flags));
  check(stream_ != nullptr);
  left_ = member.bytes;
  checksum_ = 0;
}

void Reader::read(void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += kChunkBytes) {
    Bytef* chunk = static_cast<Bytef*>(data) + done;
    const auto count = static_cast<size_t>(std::min(bytes - done, kChunkBytes));
    check(mz_zip_reader_extract_iter_read(stream_.get(), chunk, count) == count);
    checksum_ = crc32_z(checksum_, chunk, count);
  }
  left_ -= bytes;
}

void Reader::close() {
  std::vector<Bytef> rest(std::clamp<int64_t>(left_, 1, kChunkBytes));
  while (left_ > 0) read(rest.data(), std::min(left_, kChunkBytes));
  if (mz_zip_reader_extract_iter_read(stream_.get(), rest.data(), 1) > 0) {
    reject("it has more data than the zip directory says");
  }
  if (checksum_ != stream_->file_stat.m_crc32) reject("its checksum is wrong");
  check(mz_zip_reader_extract_iter_free(stream_.release()));
}

Writer::Writer(platform::AtomicFile& file, bool compress) : file_(file), compress_(compress) {
  archive_.m_pIO_opaque = this;
  archive_.m_pWrite = [](void* opaque, mz_uint64 offset, const void* data, size_t bytes) {
    auto& self = *static_cast<Writer*>(opaque);
    return callback(self.archive_, bytes, [&] {
      self.file_.write_at(static_cast<int64_t>(offset), {static_cast<const char*>(data), bytes});
    });
  };
}

void Writer::check(bool succeeded) {
  if (!succeeded) fail<InvalidArgument>("save", "cannot write zip: ", archive_.failure("save"));
}

void Writer::add(const std::string& name, std::string_view head, std::string_view body) {
  if (std::ssize(name) > kLongestName || !is_utf8(name) || name.find('\0') != std::string::npos ||
      name.starts_with('/')) {
    fail<InvalidArgument>("save", "the name ", in_quotes(name), " must be UTF-8 of at most ",
                          kLongestName, " bytes, none of them zero, and not start with /");
  }
  if (archive_.m_zip_mode == MZ_ZIP_MODE_INVALID) {
    check(mz_zip_writer_init_v2(&archive_, 0, MZ_ZIP_FLAG_WRITE_ZIP64));
  }
  const auto next = [](void* opaque, mz_uint64, void* data, size_t most) {
    auto& [first, second] = *static_cast<std::array<std::string_view, 2>*>(opaque);
    std::string_view& source = first.empty() ? second : first;
    const size_t count = source.copy(static_cast<char*>(data), most);
    source.remove_prefix(count);
    return count;
  };
  std::array sources = {head, body};
  const uint64_t bytes = head.size() + body.size();
  // miniz gives 64-bit sizes by a member's own size, and deflate may grow one past 32 bits.
  const bool may_outgrow = bytes < MZ_UINT32_MAX && bytes + bytes / 1024 >= MZ_UINT32_MAX;
  const mz_uint level = compress_ && !may_outgrow ? MZ_DEFAULT_LEVEL : MZ_NO_COMPRESSION;
  check(mz_zip_writer_add_read_buf_callback(&archive_, name.c_str(), next, &sources, bytes, nullptr,
                                            nullptr, 0, level | MZ_ZIP_FLAG_WRITE_HEADER_SET_SIZE,
                                            nullptr, 0, nullptr, 0));
  if (mz_zip_get_central_dir_size(&archive_) > kMaxHeaderBytes) {
    fail<InvalidArgument>("save", "the list of tensors takes more than ", kMaxHeaderBytes,
                          " bytes");
  }
}

void Writer::finish() {
  // NumPy does not know an empty archive in zip64.
  if (archive_.m_zip_mode == MZ_ZIP_MODE_INVALID) check(mz_zip_writer_init(&archive_, 0));
  check(mz_zip_writer_finalize_archive(&archive_));
}

}  // namespace tenfuse::io::zip
