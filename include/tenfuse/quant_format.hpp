#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "tenfuse/export.hpp"

namespace tenfuse {

/// How a run of weights is stored: a block in GGUF's layout of that name.
enum class QuantFormat : uint8_t { Q4_0, Q5_0, Q8_0, Q4_K, Q6_K, MXFP4 };

inline constexpr std::array kAllQuantFormats = {QuantFormat::Q4_0, QuantFormat::Q5_0,
                                                QuantFormat::Q8_0, QuantFormat::Q4_K,
                                                QuantFormat::Q6_K, QuantFormat::MXFP4};

/// "q4_0", "q4_k", "mxfp4", ...
TENFUSE_API std::string_view name(QuantFormat format);
/// The inverse of `name`. Throws InvalidArgument.
TENFUSE_API QuantFormat parse_quant_format(std::string_view text);
/// The weights in a block, and the bytes that they take.
TENFUSE_API int64_t block_size(QuantFormat format);
TENFUSE_API int64_t block_bytes(QuantFormat format);

}  // namespace tenfuse
