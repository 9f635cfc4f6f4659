#pragma once

// The processes that `mpirun` has started, called ranks. The first call here joins them, through a
// plug-in that links MPI; a process that no launcher has started is rank 0 of 1, and needs neither.
// Where the ranks cannot be joined, or one has ended, a call throws BackendUnavailable.
//
// Every rank makes the same collective calls in the same order, on tensors of the same shapes and
// dtypes; otherwise each throws InvalidArgument. Data goes through the host, and no gradient is
// recorded.

#include <cstdint>
#include <vector>

#include "tenfuse/scalar_op.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse::distributed {

/// Whether the plug-in and its MPI can be loaded. This joins nothing.
TENFUSE_API bool is_available();

/// This process's number, from 0.
TENFUSE_API int64_t get_rank();
/// Its number among the ranks of its own machine.
TENFUSE_API int64_t get_local_rank();
/// The number of ranks.
TENFUSE_API int64_t get_world_size();

/// Waits until every rank has called it.
TENFUSE_API void barrier();
/// Replaces `tensor` on every rank by the ranks' tensors, combined element by element. Half
/// precision is combined in float32, and rounded once. NaN wins a maximum or a minimum.
TENFUSE_API void all_reduce(const Tensor& tensor, ReduceOp op = ReduceOp::Sum);
/// Replaces `tensor` on every rank by that of rank `src`.
TENFUSE_API void broadcast(const Tensor& tensor, int64_t src = 0);

inline constexpr int64_t kDefaultBucketBytes = int64_t{25} << 20;

/// Replaces each parameter's gradient by its mean over the ranks; call it after backward. Gradients
/// travel together in buckets of up to `bucket_bytes`, and a larger one alone. A gradient that only
/// some ranks have counts as zeros on the others.
TENFUSE_API void average_gradients(const std::vector<Tensor>& parameters,
                                   int64_t bucket_bytes = kDefaultBucketBytes);

}  // namespace tenfuse::distributed
