#pragma once

// A view of a storage that stands for quantized blocks, as a kernel's operand.

#include "webgpu/launch.hpp"

namespace tenfuse::webgpu {

/// Every format's groups are multiples of this many weights.
inline constexpr int64_t kLeastGroup = 16;

/// Null for an ordinary view.
inline const Blocks* blocks_of(const View& view) {
  return view.storage != nullptr ? view.storage->blocks() : nullptr;
}

/// The bytes of the blocks that such a view reaches into.
View bytes_of_blocks(const View& view);
/// How many weights of the first of those blocks come before the view's first.
int64_t weights_skipped(const View& view);

/// The operand's `load_` and `load_quad_`, from the text of kernels/blocks.wgsl.
std::string block_loads(const Operand& operand, std::string_view text);

}  // namespace tenfuse::webgpu
