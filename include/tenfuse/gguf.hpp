#pragma once

// GGUF files, with their typed metadata. Errors are as in `io.hpp`.

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "tenfuse/io.hpp"

namespace tenfuse {

/// The types of metadata, by their numbers in a file.
enum class GgufType : uint8_t {
  UInt8,
  Int8,
  UInt16,
  Int16,
  UInt32,
  Int32,
  Float32,
  Bool,
  String,
  Array,
  UInt64,
  Int64,
  Float64,
};

struct GgufValue;

struct GgufArray {
  /// That of every item.
  GgufType type = GgufType::Int32;
  std::vector<GgufValue> items;
};

/// Its alternatives are in the order of GgufType.
struct GgufValue : std::variant<uint8_t, int8_t, uint16_t, int16_t, uint32_t, int32_t, float, bool,
                                std::string, GgufArray, uint64_t, int64_t, double> {
  using variant::variant;
  GgufType type() const { return static_cast<GgufType>(index()); }
};

using GgufMetadata = std::map<std::string, GgufValue>;

struct GgufContents : FileContents {
  GgufMetadata metadata;
};

/// The tensors of a file of version 2 or 3, in its order and shaped row-major. Quantized ones stay
/// so: see `is_quantized`. Any file of a split model gives the whole, without the "split." keys.
TENFUSE_API GgufContents load_gguf(const std::string& path, Device device = {},
                                   const LoadOptions& options = {});
/// The metadata alone, or nothing if the file is of another format.
TENFUSE_API std::optional<GgufMetadata> load_gguf_metadata(const std::string& path);

/// Writes version 3, aligned as "general.alignment" says, or to 32 bytes. The format has no bool,
/// uint8 or FP8 tensors, so those throw DTypeMismatch.
TENFUSE_API void save_gguf(const std::string& path, const NamedTensors& tensors,
                           const GgufMetadata& metadata = {});

}  // namespace tenfuse
