#include "io/gguf_header.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "core/arithmetic.hpp"
#include "io/elements.hpp"
#include "io/reject.hpp"
#include "io/text.hpp"

namespace tenfuse::io::gguf {
namespace {

constexpr uint32_t kVersion = 3;
constexpr int64_t kDefaultAlignment = 32;
constexpr int64_t kLargestAlignment = 1 << 24;
/// Each takes 40 bytes of memory, however few it has in the file.
constexpr int64_t kMostValues = 1 << 23;
constexpr int kDeepestArray = 8;
constexpr int64_t kReadAhead = 1 << 16;

using Variant = GgufValue::variant;

/// Holds a header to its limits, both ways.
class Limits {
 public:
  void count_values(uint64_t count, int depth) {
    if (depth > kDeepestArray) reject("its arrays are nested more than ", kDeepestArray, " deep");
    if (std::cmp_greater(count, kMostValues - values_))
      reject("its header has more than ", kMostValues, " values and tensors");
    values_ += static_cast<int64_t>(count);
  }

  static void check_bytes(int64_t so_far, uint64_t more) {
    if (std::cmp_greater(more, kMaxHeaderBytes - so_far))
      reject("its header takes more than ", kMaxHeaderBytes, " bytes");
  }

 private:
  int64_t values_ = 0;
};

class Reader {
 public:
  explicit Reader(const platform::InputFile& file) : file_(file) {}

  Header header() {
    if (take(kMagic.size()) != kMagic) reject("it is no GGUF file");
    const auto version = number<uint32_t>();
    if (version != 0 && (version & 0xFFFFFF) == 0)
      reject("it is a big-endian GGUF file; convert it with gguf-convert-endian");
    if (version != 2 && version != kVersion)
      reject("it has GGUF version ", version, "; versions 2 and 3 are read");
    const uint64_t tensors = count(0), keys = count(0);
    Header header;
    for (uint64_t i = 0; i < keys; ++i) {
      const std::string key = text();
      GgufValue own = within("key " + in_quotes(key), [&] { return value(type(), 0); });
      if (!header.metadata.emplace(key, std::move(own)).second)
        reject("it has the key ", in_quotes(key), " twice");
    }
    for (uint64_t i = 0; i < tensors; ++i) {
      const std::string name = text();
      header.entries.push_back(within("tensor " + in_quotes(name), [&] { return entry(name); }));
    }
    header.bytes = round_up(position_, alignment_of(header.metadata));
    return header;
  }

 private:
  void check_has(uint64_t bytes) const {
    if (std::cmp_greater(bytes, file_.size() - position_))
      reject("it ends within its header; it is truncated");
    Limits::check_bytes(position_, bytes);
  }

  /// The view lasts until the next call.
  std::string_view take(uint64_t bytes) {
    check_has(bytes);
    const auto size = static_cast<int64_t>(bytes);
    if (position_ + size > buffer_start_ + std::ssize(buffer_)) {
      buffer_start_ = position_;
      buffer_ = file_.read(position_, std::min(size + kReadAhead, file_.size() - position_));
    }
    position_ += size;
    return std::string_view(buffer_).substr(position_ - size - buffer_start_, size);
  }

  template <class T>
  T number() {
    T result;
    std::memcpy(&result, take(sizeof(T)).data(), sizeof(T));
    return result;
  }

  std::string text() { return std::string(take(number<uint64_t>())); }

  uint64_t count(int depth) {
    const auto result = number<uint64_t>();
    check_has(result);
    limits_.count_values(result, depth);
    return result;
  }

  GgufType type() {
    const auto code = number<uint32_t>();
    if (code >= std::variant_size_v<Variant>) reject("it has the unknown type ", code);
    return static_cast<GgufType>(code);
  }

  template <size_t kIndex = 0>
  GgufValue value(GgufType wanted, int depth) {
    using T = std::variant_alternative_t<kIndex, Variant>;
    if constexpr (kIndex + 1 < std::variant_size_v<Variant>) {
      if (static_cast<size_t>(wanted) != kIndex) return value<kIndex + 1>(wanted, depth);
    }
    if constexpr (std::is_same_v<T, GgufArray>) {
      GgufArray array{type(), {}};
      for (uint64_t left = count(depth + 1); left > 0; --left)
        array.items.push_back(value(array.type, depth + 1));
      return array;
    } else if constexpr (std::is_same_v<T, std::string>) {
      return text();
    } else if constexpr (std::is_same_v<T, bool>) {
      return number<uint8_t>() != 0;
    } else {
      return number<T>();
    }
  }

  Entry entry(const std::string& name) {
    if (!is_utf8(name)) reject("its name is not UTF-8");
    const auto rank = number<uint32_t>();
    if (rank > kMaxRank) reject("it has ", rank, " axes; the most is ", kMaxRank);
    std::vector<int64_t> sizes(rank);
    std::generate(sizes.rbegin(), sizes.rend(), [&] { return number<int64_t>(); });
    return {name, checked_shape(sizes), number<uint32_t>(), number<uint64_t>()};
  }

  const platform::InputFile& file_;
  int64_t position_ = 0;
  std::string buffer_;
  int64_t buffer_start_ = 0;
  Limits limits_;
};

class Writer {
 public:
  std::string header(const Header& header) && {
    bytes_ = kMagic;
    put(kVersion);
    put_count(header.entries.size(), 0);
    put_count(header.metadata.size(), 0);
    for (const auto& [key, value] : header.metadata) {
      put(key);
      put(static_cast<uint32_t>(value.type()));
      within("key " + in_quotes(key), [&, &value = value] { put_value(value, 0); });
    }
    for (const Entry& entry : header.entries) {
      if (!is_utf8(entry.name)) reject("the name ", in_quotes(entry.name), " is not UTF-8");
      put(entry.name);
      put(static_cast<uint32_t>(entry.shape.size()));
      for (int64_t axis = entry.shape.size() - 1; axis >= 0; --axis) put(entry.shape[axis]);
      put(entry.type);
      put(entry.offset);
    }
    Limits::check_bytes(0, bytes_.size());
    bytes_.resize(round_up(std::ssize(bytes_), alignment_of(header.metadata)));
    return std::move(bytes_);
  }

 private:
  template <class T>
  void put(T number) {
    bytes_.append(reinterpret_cast<const char*>(&number), sizeof(T));
  }

  void put(const std::string& text) {
    put(uint64_t{text.size()});
    bytes_ += text;
  }

  void put_count(uint64_t count, int depth) {
    limits_.count_values(count, depth);
    put(count);
  }

  void put_value(const GgufValue& value, int depth) {
    const auto put_any = [&]<class T>(const T& own) {
      if constexpr (std::is_same_v<T, GgufArray>) {
        put(static_cast<uint32_t>(own.type));
        put_count(own.items.size(), depth + 1);
        for (const GgufValue& item : own.items) {
          if (item.type() != own.type) reject("an array's items must all have its type");
          put_value(item, depth + 1);
        }
      } else {
        put(own);
      }
    };
    std::visit(put_any, static_cast<const Variant&>(value));
  }

  std::string bytes_;
  Limits limits_;
};

}  // namespace

int64_t alignment_of(const GgufMetadata& metadata) {
  const auto found = metadata.find("general.alignment");
  if (found == metadata.end()) return kDefaultAlignment;
  const auto* alignment = std::get_if<uint32_t>(&found->second);
  if (alignment == nullptr || !std::has_single_bit(*alignment) || *alignment > kLargestAlignment)
    reject("general.alignment must be a uint32, and a power of two up to ", kLargestAlignment);
  return *alignment;
}

Header read_header(const platform::InputFile& file) { return Reader(file).header(); }

std::string format_header(const Header& header) { return Writer().header(header); }

}  // namespace tenfuse::io::gguf
