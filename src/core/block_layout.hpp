#pragma once

// The one description of each quantized format, from which every kernel and the quantizer are made.
//
// A weight is `scale * level - minimum`. Its level comes from its code, which lies in one or two
// bit fields. The scale is the block's, times its group's if groups have any.

#include <array>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <utility>

#include "tenfuse/quant_format.hpp"

namespace tenfuse {

/// `bits` of each weight's code. A run of weights has the lowest bits of `run` neighbouring bytes,
/// the next run has the bits above those, and so on until the bytes are full.
struct BitField {
  int offset = 0;
  /// 0 if there is no such field.
  int bits = 0;
  int run = 1;

  /// The weights that fill `run` bytes.
  constexpr int period() const { return run * 8 / bits; }
  constexpr int byte_of(int weight) const {
    return offset + weight / period() * run + weight % run;
  }
  constexpr int shift_of(int weight) const { return weight % period() / run * bits; }
  constexpr int mask() const { return (1 << bits) - 1; }
};

enum class Levels : uint8_t {
  Offset,  ///< The code less `zero`.
  Signed,  ///< The code, as an int8.
  E2M1,    ///< Twice the 4-bit float: bit 3 is the sign, and the rest index `kE2M1Magnitudes`.
};

/// 0, 1, 2, 3, 4, 6, 8 and 12, from the lowest four bits up.
inline constexpr uint32_t kE2M1Magnitudes = 0xC8643210;

enum class BlockScale : uint8_t {
  Float16,
  Exponent,  ///< A byte e, for 2^(e - 128).
};

enum class GroupScales : uint8_t {
  None,
  Int8,
  /// Eight scales and eight minima of 6 bits, in 12 bytes. The minima are multiples of a second
  /// float16, which follows the block's scale. Bytes j and j + 4 hold group j's two, for j below 4.
  /// Group j + 4 has its low bits in the halves of byte j + 8, and its high bits above group j's.
  SixBitsWithMinima,
};

struct BlockLayout {
  std::string_view name;
  /// Its number in a GGUF file.
  uint32_t gguf_type;
  int size;
  int bytes;
  BitField low;
  /// The code's bits above those of `low`.
  BitField high{};
  Levels levels = Levels::Offset;
  int zero = 0;
  BlockScale scale = BlockScale::Float16;
  int scale_offset = 0;
  GroupScales group_scales = GroupScales::None;
  int group_offset = 0;
  /// The weights that share a scale.
  int group = 32;

  constexpr int groups() const { return size / group; }
};

/// In the order of QuantFormat.
inline constexpr std::array<BlockLayout, kAllQuantFormats.size()> kBlockLayouts = {{
    {.name = "q4_0", .gguf_type = 2, .size = 32, .bytes = 18, .low = {2, 4, 16}, .zero = 8},
    {.name = "q5_0",
     .gguf_type = 6,
     .size = 32,
     .bytes = 22,
     .low = {6, 4, 16},
     .high = {2, 1, 1},
     .zero = 16},
    {.name = "q8_0",
     .gguf_type = 8,
     .size = 32,
     .bytes = 34,
     .low = {2, 8, 32},
     .levels = Levels::Signed},
    {.name = "q4_k",
     .gguf_type = 12,
     .size = 256,
     .bytes = 144,
     .low = {16, 4, 32},
     .group_scales = GroupScales::SixBitsWithMinima,
     .group_offset = 4},
    {.name = "q6_k",
     .gguf_type = 14,
     .size = 256,
     .bytes = 210,
     .low = {0, 4, 64},
     .high = {128, 2, 32},
     .zero = 32,
     .scale_offset = 208,
     .group_scales = GroupScales::Int8,
     .group_offset = 192,
     .group = 16},
    {.name = "mxfp4",
     .gguf_type = 39,
     .size = 32,
     .bytes = 17,
     .low = {1, 4, 16},
     .levels = Levels::E2M1,
     .scale = BlockScale::Exponent},
}};

constexpr const BlockLayout& layout_of(QuantFormat format) {
  return kBlockLayouts[static_cast<size_t>(format)];
}

/// `make(constant)` for each format, where `constant` is a `std::integral_constant` of it.
template <class Make>
constexpr auto for_each_format(const Make& make) {
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{make(std::integral_constant<QuantFormat, kAllQuantFormats[kIndex]>())...};
  }
  (std::make_index_sequence<kAllQuantFormats.size()>());
}

}  // namespace tenfuse
