#pragma once

#include "tenfuse/attention_descriptors.hpp"
#include "webgpu/indexing.hpp"

namespace tenfuse::webgpu {

bool supports(const AttentionDesc& desc);
/// `indexer` is told of a range that is not within the keys.
void attention(Runner& runner, Indexer& indexer, const AttentionDesc& desc);
void attention_backward(Runner& runner, Indexer& indexer, const AttentionBackwardDesc& desc);

}  // namespace tenfuse::webgpu
