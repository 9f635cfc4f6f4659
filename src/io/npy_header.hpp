#pragma once

// An .npy file is a magic string, a version, a length, a Python dict of that length that gives the
// dtype, the order and the shape, and the elements.

#include <string>
#include <string_view>

#include "io/elements.hpp"

namespace tenfuse::io::npy {

inline constexpr std::string_view kMagic = "\x93NUMPY";

struct Header {
  StoredArray array;
  bool fortran_order = false;
  /// What the file holds after the elements.
  int64_t trailing_bytes = 0;
};

/// All that comes before the elements of a row-major array.
std::string format_header(DType dtype, const Shape& shape);

/// Reads up to the elements. Throws FormatError unless they fit in `file_bytes`, and
/// UnsupportedEntry for what is no array of numbers.
Header read_header(const Read& read, int64_t file_bytes);

}  // namespace tenfuse::io::npy
