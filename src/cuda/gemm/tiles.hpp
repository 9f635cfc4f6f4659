#pragma once

#include <vector>

#include "cuda/gemm/tiling.hpp"
#include "cuda/runtime/hardware.hpp"

namespace tenfuse::cuda {

/// The shapes of `kernel` that can run `problem` within the GPU's registers and shared memory.
std::vector<Tiling> tilings_for(GemmKernel kernel, const GemmProblem& problem,
                                const Hardware& hardware);

/// `Tiling::unroll_epilogue`, for gemm/epilogue.cuh.
bool unrolls_block_epilogue(const EpilogueShape& epilogue);

/// The tiles of the whole batch, with those that only fill a cluster up.
int64_t tile_count(const GemmProblem& problem, const Tiling& tiling);

/// How many blocks a multiprocessor runs at once.
int64_t resident_blocks(const GemmProblem& problem, const Tiling& tiling, const Hardware& hardware);

/// Those that whole clusters of this tiling can occupy.
int64_t usable_multiprocessors(const Tiling& tiling, const Hardware& hardware);

}  // namespace tenfuse::cuda
