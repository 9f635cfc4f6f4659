#pragma once

// What comes before a GGUF file's data.

#include <string>
#include <vector>

#include "platform/files.hpp"
#include "tenfuse/gguf.hpp"

namespace tenfuse::io::gguf {

inline constexpr std::string_view kMagic = "GGUF";

struct Entry {
  std::string name;
  /// Row-major, which is the reverse of the file's order.
  Shape shape;
  uint32_t type;
  /// From the start of the data.
  uint64_t offset;
};

struct Header {
  GgufMetadata metadata;
  std::vector<Entry> entries;
  /// Where the data starts. An empty model's file may end before that.
  int64_t bytes = 0;
};

/// Throws FormatError for one that is not a power of two in a uint32.
int64_t alignment_of(const GgufMetadata& metadata);

Header read_header(const platform::InputFile& file);
/// With its padding. Throws FormatError for one that `read_header` would refuse.
std::string format_header(const Header& header);

}  // namespace tenfuse::io::gguf
