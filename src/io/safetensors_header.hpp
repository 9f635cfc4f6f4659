#pragma once

// A safetensors file is a little-endian 64-bit length, a JSON header of that length, and the
// tensors' bytes, back to back.

#include <map>
#include <string>
#include <string_view>

#include "tenfuse/io.hpp"

namespace tenfuse::safetensors {

inline constexpr int64_t kMaxHeaderBytes = 100'000'000;

struct Entry {
  DType dtype;
  Shape shape;
  /// From the end of the header.
  int64_t offset;

  int64_t bytes() const { return shape.numel() * itemsize(dtype); }
};

struct Header {
  std::map<std::string, Entry> entries;
  Metadata metadata;
};

/// The JSON, padded to a multiple of 8 bytes. Throws InvalidArgument for a name that it cannot
/// hold.
std::string format_header(const Header& header);

/// Throws FormatError, with the cause alone, unless the entries fill `data_bytes` exactly.
Header parse_header(std::string_view text, int64_t data_bytes);

}  // namespace tenfuse::safetensors
