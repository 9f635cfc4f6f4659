#pragma once

// Quantized weights, as the kernels see them.

#include <string>

#include "cuda/runtime/context.hpp"
#include "tenfuse/descriptors.hpp"

namespace tenfuse::cuda {

/// Defines `struct Format` (common/block_layout.cuh).
std::string format_text(QuantFormat format);

/// The bytes of a B whose blocks lie along K, as uint8 [batch..., the bytes of K, n].
View bytes_of(const View& b);

std::string dequantize_source(QuantFormat format, DType dtype);

/// `Backend::dequantize`, for values that start on 16 bytes.
void launch_dequantize(Context& context, const BlocksDesc& desc);

}  // namespace tenfuse::cuda
