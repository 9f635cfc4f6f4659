#pragma once

// A file that cannot be opened or written throws InvalidArgument, and a damaged one FormatError.
// Both name the file and the cause.

#include <map>
#include <string>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

using TensorMap = std::map<std::string, Tensor>;
using Metadata = std::map<std::string, std::string>;

/// Writes a safetensors file. It replaces an existing file in one step, once it is whole and on
/// disk. Equal tensors and metadata give equal bytes.
TENFUSE_API void save(const std::string& path, const TensorMap& tensors,
                      const Metadata& metadata = {});
/// Throws what `save` would for a path that it cannot write, and changes nothing.
TENFUSE_API void check_writable(const std::string& path);

/// The tensors of a safetensors file.
TENFUSE_API TensorMap load(const std::string& path, Device device = {});
/// The metadata of a safetensors file.
TENFUSE_API Metadata load_metadata(const std::string& path);

/// The uint8 tensor of an IDX file, such as MNIST's, gzipped or plain.
TENFUSE_API Tensor load_idx(const std::string& path);

}  // namespace tenfuse
