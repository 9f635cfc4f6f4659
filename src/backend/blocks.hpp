#pragma once

// Quantized weights on a backend that cannot read blocks.

#include <functional>

#include "tenfuse/descriptors.hpp"

namespace tenfuse {

inline bool has_blocks(const View& view) { return view.storage->blocks() != nullptr; }

/// By one map, which is derived from the format's layout.
void dequantize_by_map(const BlocksDesc& desc);

/// Calls `run` with a `b` that is dequantized into scratch memory.
void run_dequantized(const GemmDesc& desc, const std::function<void(const GemmDesc&)>& run);
/// The same, on some columns at a time where that bounds the scratch memory.
void run_dequantized_in_parts(const GemmDesc& desc,
                              const std::function<void(const GemmDesc&)>& run);

}  // namespace tenfuse
