#pragma once

// A file that cannot be opened or written throws InvalidArgument, and a damaged one FormatError.
// Both name the file and the cause. Nothing in a file is ever executed.

#include <concepts>
#include <map>
#include <string>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

using TensorMap = std::map<std::string, Tensor>;
using Metadata = std::map<std::string, std::string>;

struct SaveOptions {
  /// Deflates an .npz file.
  bool compress = false;
  /// The most tensor data in one shard. A larger tensor gets a shard to itself.
  int64_t max_shard_bytes = 5'000'000'000;
};

struct LoadOptions {
  /// Maps a safetensors file instead of reading it. Turn this off if another program may rewrite
  /// the file in place while its tensors are in use.
  bool mmap = true;
  /// Reads int16 and uint16 as int32, and uint32 and uint64 as int64, instead of refusing them.
  bool widen = false;
  /// The most that a compressed file may expand to.
  int64_t max_decompressed_bytes = int64_t{16} << 30;
};

/// Writes the format that the name ends in: .npz, .npy (one tensor), .safetensors.index.json (an
/// index, with shards beside it), and otherwise safetensors. Only safetensors hold metadata. What
/// was there is replaced in one step, once the new is whole and on disk. Equal tensors and metadata
/// give equal bytes.
TENFUSE_API void save(const std::string& path, const TensorMap& tensors,
                      const Metadata& metadata = {}, const SaveOptions& options = {});
/// Writes one tensor to an .npy file. As a template, it leaves `save(path, {})` unambiguous.
template <std::same_as<Tensor> T>
void save(const std::string& path, const T& tensor) {
  save(path, TensorMap{{"arr_0", tensor}});
}
/// Throws what `save` would for a path that it cannot write, and changes nothing.
TENFUSE_API void check_writable(const std::string& path);

/// The tensors of a safetensors file, a shard index, an .npz file, or an .npy file, whose tensor is
/// named "arr_0". The content tells the format. Writing to a tensor never changes the file.
TENFUSE_API TensorMap load(const std::string& path, Device device = {},
                           const LoadOptions& options = {});
/// The tensor of an .npy file, or of any other that holds exactly one.
TENFUSE_API Tensor load_tensor(const std::string& path, Device device = {},
                               const LoadOptions& options = {});
/// The metadata of a safetensors file or a shard index. NumPy's formats have none.
TENFUSE_API Metadata load_metadata(const std::string& path);

/// The uint8 tensor of an IDX file, such as MNIST's, gzipped or plain.
TENFUSE_API Tensor load_idx(const std::string& path);

}  // namespace tenfuse
