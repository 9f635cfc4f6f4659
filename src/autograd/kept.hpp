#pragma once

// Saved tensors by their memory, so that backward can move to a copy before a write that the
// storage's version will not show.

#include <memory>

#include "autograd/saved.hpp"

namespace tenfuse::autograd {

/// Gives a read-only copy. This layer knows no op.
using Snapshot = Tensor (*)(const Tensor&);

/// Keeps the values of `tensor` for backward.
std::shared_ptr<Deferred> keep(const Tensor& tensor);

/// How many references to the storage of `x` are those of saved tensors. It does not count a GPU
/// tensor that required a gradient.
int64_t count_kept(const Tensor& x);
/// Replaces by a snapshot each saved tensor that may overlap `x`.
void snapshot_kept(const Tensor& x, Snapshot snapshot);
/// While the result lives, a tensor on `storage` is saved as a snapshot.
std::shared_ptr<void> expose(const Storage& storage, Snapshot snapshot);

}  // namespace tenfuse::autograd
