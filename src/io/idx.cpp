// An IDX file is two zero bytes, a type code, a rank, that many big-endian 32-bit sizes, and the
// elements in row-major order.

#include <zlib.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string_view>
#include <utility>

#include "io/elements.hpp"
#include "io/reject.hpp"
#include "platform/files.hpp"
#include "tenfuse/io.hpp"

namespace tenfuse {
namespace {

constexpr const char* kOp = "load_idx";
/// Each type code, with NumPy's name for it.
constexpr std::pair<int, std::string_view> kTypeCodes[] = {
    {0x08, "u1"}, {0x09, "i1"}, {0x0B, "i2"}, {0x0C, "i4"}, {0x0D, "f4"}, {0x0E, "f8"}};

/// Reads a file through gzip if its content is compressed, whatever its name.
class Reader {
 public:
  explicit Reader(const std::string& path)
      : path_(path),
        stored_bytes_(platform::InputFile(kOp, path).size()),
        file_(gzopen(path.c_str(), "rb"), gzclose) {
    if (file_ == nullptr) fail<InvalidArgument>(kOp, "cannot open ", path);
  }

  const std::string& path() const { return path_; }
  bool is_compressed() const { return gzdirect(file_.get()) == 0; }
  int64_t most_bytes() const { return stored_bytes_ * (is_compressed() ? io::kMaxExpansion : 1); }

  void read(void* data, int64_t bytes, const char* what) {
    const int64_t count = read_some(data, bytes);
    if (count < bytes)
      reject("it is truncated: its ", what, " ends after ", count, " of ", bytes, " bytes");
  }

  /// Reading on to the end also makes zlib verify its checksum.
  void expect_end() {
    char extra = 0;
    if (read_some(&extra, 1) > 0) reject("it has more data than its header says");
    if (status() == Z_BUF_ERROR) reject("it is truncated: its gzip checksum is missing");
  }

  template <class... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    fail<FormatError>(kOp, path_, ": ", parts...);
  }

 private:
  int64_t read_some(void* data, int64_t bytes) {
    const size_t count = gzfread(data, 1, bytes, file_.get());
    if (status() == Z_ERRNO) fail<InvalidArgument>(kOp, "cannot read ", path_);
    if (status() != Z_OK && status() != Z_BUF_ERROR) reject("its gzip data is damaged");
    return static_cast<int64_t>(count);
  }

  int status() const {
    int code = Z_OK;
    gzerror(file_.get(), &code);
    return code;
  }

  std::string path_;
  int64_t stored_bytes_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

const io::ElementType* type_of(int code, const Reader& reader) {
  for (const auto& [known, name] : kTypeCodes) {
    if (code == known) return io::find_element_type(&io::ElementType::numpy_name, name);
  }
  reader.reject("it is not an IDX file: the format has no type code ", code);
}

io::StoredArray read_header(Reader& reader) {
  std::array<uint8_t, 4> bytes{};
  reader.read(bytes.data(), 4, "header");
  if (bytes[0] != 0 || bytes[1] != 0) reader.reject("it is not an IDX file");
  const io::ElementType* type = type_of(bytes[2], reader);
  const int rank = bytes[3];
  if (rank > kMaxRank) reader.reject("it has ", rank, " axes; the limit is ", kMaxRank);
  Shape shape;
  for (int axis = 0; axis < rank; ++axis) {
    reader.read(bytes.data(), 4, "header");
    shape.push_back(int64_t{bytes[0]} << 24 | bytes[1] << 16 | bytes[2] << 8 | bytes[3]);
  }
  io::within(concat(kOp, ": ", reader.path()), [&] { io::checked_shape(shape); });
  const io::StoredArray array{.type = type, .shape = shape, .big_endian = true};
  if (array.bytes() > reader.most_bytes()) {
    reader.reject("it is truncated: its header claims ", shape, ", more than the file can hold");
  }
  const int64_t limit = LoadOptions().max_decompressed_bytes;
  if (reader.is_compressed() && array.bytes() > limit) {
    reader.reject("it expands to more than ", limit, " bytes; decompress it first");
  }
  return array;
}

}  // namespace

Tensor load_idx(const std::string& path) {
  Reader reader(platform::expand_home(path));
  const auto read = [&](void* data, int64_t bytes) { reader.read(data, bytes, "data"); };
  Tensor x = io::read_array(read_header(reader), read, {});
  reader.expect_end();
  return x;
}

}  // namespace tenfuse
