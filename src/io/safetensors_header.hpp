#pragma once

// A safetensors file is a little-endian 64-bit length, a JSON header of that length, and the
// tensors' bytes, back to back.

#include <map>
#include <string>
#include <string_view>

#include "io/elements.hpp"

namespace tenfuse::io::safetensors {

inline constexpr int64_t kLengthBytes = sizeof(uint64_t);

struct Entry {
  /// Its type is null if tensors have no such dtype.
  StoredArray array;
  /// As the file names it.
  std::string dtype;
  /// From the end of the header.
  int64_t offset;
  int64_t bytes;
};

struct Header {
  std::map<std::string, Entry> entries;
  Metadata metadata;
};

/// The JSON, padded so that the data starts on a cache line. Throws InvalidArgument for a name that
/// it cannot hold.
std::string format_header(const Header& header);

/// Throws FormatError unless the entries fill `data_bytes` exactly.
Header parse_header(std::string_view text, int64_t data_bytes);

}  // namespace tenfuse::io::safetensors
