#pragma once

#include "cuda/attention/select.hpp"
#include "cuda/kernels/attention/arguments.cuh"
#include "cuda/rows/indexing.hpp"
#include "tenfuse/attention_descriptors.hpp"

namespace tenfuse::cuda {

/// An axis of size 1, or one that the view lacks, gets stride 0.
arguments::Strided strided(const View& view);

/// All but `aligned_results`, which depends on the pass.
AttentionProblem describe(const AttentionDesc& desc);

void launch_attention(Context& context, const IndexFaults& faults, const AttentionDesc& desc);
void launch_attention_backward(Context& context, const IndexFaults& faults,
                               const AttentionBackwardDesc& desc);

}  // namespace tenfuse::cuda
