#pragma once

// An .npy file is a magic string, a version, a length, a Python dict of that length that gives the
// dtype, the order and the shape, and the elements.

#include <string>

#include "io/elements.hpp"

namespace tenfuse::io::npy {

struct Header {
  StoredArray array;
  bool fortran_order = false;
};

/// All that comes before the elements of a row-major array.
std::string format_header(DType dtype, const Shape& shape);

/// Reads up to the elements. Throws FormatError unless they fill the rest of `file_bytes` exactly.
Header read_header(const Read& read, int64_t file_bytes);

}  // namespace tenfuse::io::npy
