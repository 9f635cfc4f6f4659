#pragma once

// Each format's reader and writer. A reader's FormatError has the cause, but not the file's name.

#include <string>

#include "platform/atomic_file.hpp"
#include "platform/files.hpp"
#include "tenfuse/gguf.hpp"
#include "tenfuse/io.hpp"

namespace tenfuse::io {

enum class Format : uint8_t { Safetensors, Shards, Npy, Npz, Gguf };

inline constexpr std::string_view kIndexEnding = ".safetensors.index.json";

/// Whether `path` ends in `ending`, which is in lower case, whatever its own case.
bool has_ending(std::string_view path, std::string_view ending);
Format format_by_name(const std::string& path);
/// By the first bytes, and else by name. Throws FormatError for a format that is known, but is not
/// one of these.
Format format_by_content(const platform::InputFile& file);

FileContents read_safetensors(const platform::InputFile& file, Device device,
                              const LoadOptions& options);
Metadata read_safetensors_metadata(const platform::InputFile& file);
void write_safetensors(const std::string& path, const TensorMap& tensors, const Metadata& metadata);

FileContents read_shards(const platform::InputFile& index, Device device,
                         const LoadOptions& options);
Metadata read_index_metadata(const platform::InputFile& index);
void check_index_path(const std::string& path);
void write_shards(const std::string& path, const TensorMap& tensors, const Metadata& metadata,
                  int64_t max_shard_bytes);

Tensor read_npy(const platform::InputFile& file, Device device, const LoadOptions& options);
void write_npy(const std::string& path, const Tensor& tensor);

FileContents read_npz(const platform::InputFile& file, Device device, const LoadOptions& options);
void write_npz(const std::string& path, const NamedTensors& tensors, bool compress);

GgufContents read_gguf(const platform::InputFile& file, Device device, const LoadOptions& options);
GgufMetadata read_gguf_metadata(const platform::InputFile& file);
void write_gguf(const std::string& path, const NamedTensors& tensors, const GgufMetadata& metadata);

/// What to tell somebody whose weights are a pickle.
inline constexpr std::string_view kPickleAdvice =
    ", which can run code and is never loaded; use the model's .safetensors file, or write one "
    "with safetensors.torch.save_file";

}  // namespace tenfuse::io
