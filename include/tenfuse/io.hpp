#pragma once

// A file that cannot be opened or written throws InvalidArgument, and a damaged one FormatError.
// Both name the file and the cause. Nothing in a file is ever executed. A leading "~/" in a path is
// the home folder, and a name's ending may be in either case.

#include <concepts>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

using TensorMap = std::map<std::string, Tensor>;
using NamedTensors = std::vector<std::pair<std::string, Tensor>>;
using Metadata = std::map<std::string, std::string>;

struct SaveOptions {
  /// Deflates an .npz file.
  bool compress = false;
  /// The most tensor data in one shard. A larger tensor gets a shard to itself.
  int64_t max_shard_bytes = 5'000'000'000;
};

struct LoadOptions {
  /// Maps a safetensors or GGUF file instead of reading it. No program may then rewrite the file in
  /// place while its tensors are in use.
  bool mmap = false;
  /// Reads int16 and uint16 as int32, and uint32 and uint64 as int64 if the values fit. When off,
  /// they are refused.
  bool widen = true;
  /// The most that a compressed file may expand to.
  int64_t max_decompressed_bytes = int64_t{16} << 30;
};

struct FileContents {
  /// In the file's order for an .npz or GGUF file, and otherwise by name.
  NamedTensors tensors;
  /// The name of each entry that no tensor can hold, such as text, with the reason.
  std::map<std::string, std::string> left_out;
};

/// Writes the format that the name ends in: .npz, .npy (one tensor), .gguf, .safetensors.index.json
/// (an index, with shards beside it), and otherwise safetensors. NumPy's formats hold no metadata,
/// and only GGUF holds quantized tensors. What was there is replaced in one step, once the new is
/// whole and on disk. Equal tensors and metadata give equal bytes.
TENFUSE_API void save(const std::string& path, const TensorMap& tensors,
                      const Metadata& metadata = {}, const SaveOptions& options = {});
/// Writes one tensor to an .npy file. As a template, it leaves `save(path, {})` unambiguous.
template <std::same_as<Tensor> T>
void save(const std::string& path, const T& tensor) {
  save(path, TensorMap{{"arr_0", tensor}});
}
/// `save`, with the members of an .npz or GGUF file in the order given.
TENFUSE_API void save_in_order(const std::string& path, const NamedTensors& tensors,
                               const Metadata& metadata = {}, const SaveOptions& options = {});
/// Throws what `save` would for a path that it cannot write, or whose format cannot hold
/// `metadata`, and changes nothing.
TENFUSE_API void check_writable(const std::string& path, const Metadata& metadata = {});

/// The tensors of a safetensors, GGUF or .npz file, a shard index, or an .npy file, whose tensor is
/// named "arr_0". The content tells the format. Writing to a tensor never changes the file. An
/// entry that no tensor can hold is left out, and named on standard error.
TENFUSE_API TensorMap load(const std::string& path, Device device = {},
                           const LoadOptions& options = {});
/// `load`, which keeps the order, and returns what it left out instead of printing it.
TENFUSE_API FileContents load_contents(const std::string& path, Device device = {},
                                       const LoadOptions& options = {});
/// The tensor of an .npy file, or of any other that holds exactly one.
TENFUSE_API Tensor load_tensor(const std::string& path, Device device = {},
                               const LoadOptions& options = {});
/// The metadata of a safetensors file or a shard index. NumPy's formats have none. Of a GGUF file's
/// it gives the strings; `load_gguf_metadata` gives all.
TENFUSE_API Metadata load_metadata(const std::string& path);

/// The tensor of an IDX file, such as MNIST's, gzipped or plain. int16 is read as int32.
TENFUSE_API Tensor load_idx(const std::string& path);

}  // namespace tenfuse
