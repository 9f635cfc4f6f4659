#pragma once

#include <string>

#include "cuda/attention/select.hpp"
#include "cuda/runtime/context.hpp"
#include "tenfuse/attention_descriptors.hpp"

namespace tenfuse::cuda {

/// The kernel of one pass. Of `desc` it depends on the dtype and the programs, and on which of
/// their inputs' strides are 0, 1 or -1.
KernelKey attention_key(const AttentionDesc& desc, const AttentionTiling& tiling);
std::string attention_source(const AttentionDesc& desc, const AttentionTiling& tiling);

/// The kernel `attention_<name>` of `attention/<name>.cuh`, which depends on the dtype alone.
std::string attention_helper_source(std::string_view name, DType dtype);

}  // namespace tenfuse::cuda
