#pragma once

// What a binding to another language needs of the library, beyond what its users do.

#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "tenfuse/ops/checkpoint.hpp"
#include "tenfuse/ops/function.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse::binding {

/// Between the two, `Module::to` on another thread waits before it replaces any tensor. They nest.
TENFUSE_API void begin_using_tensors();
TENFUSE_API void end_using_tensors();
/// Calls `work` at a moment when no other thread is between the two above.
TENFUSE_API void while_tensors_are_unused(const std::function<void()>& work);

/// A CPU tensor on memory that its owner may refill at any time. Backward keeps a copy of what it
/// needs from it, and the second run of a `checkpoint` gets the values of the first.
TENFUSE_API Tensor borrowed(const Tensor& x);
/// A view of the CPU tensor `x`, for code whose writes autograd cannot see. Backward works from
/// copies of what it has saved of that memory, or saves while the view lives.
TENFUSE_API Tensor lent(const Tensor& x);
/// `x`, with its place in the graph, as a tensor that refuses writes.
TENFUSE_API Tensor read_only(const Tensor& x);

/// Whether each element of `a` is the same memory as that element of `b`.
TENFUSE_API bool is_same_view(const Tensor& a, const Tensor& b);
/// The gradient of a tensor of `shape` from that of its broadcast.
TENFUSE_API Tensor unbroadcast(const Tensor& grad, const Shape& shape);

/// Whether `x` is a leaf that requires a gradient, or did before it was frozen.
TENFUSE_API bool is_parameter(const Tensor& x);
/// Says that a module holds `x`, so that no recorded op in place makes it an intermediate result.
TENFUSE_API void mark_module_state(const Tensor& x);

/// The kinds of leaf that the gradient of a tensor reaches.
struct Sources {
  bool module_state = false;
  /// One that belongs to no module.
  bool other = false;
  /// One whose tensor is gone, so that nobody can read its gradient.
  bool dropped = false;
};
TENFUSE_API Sources sources_of(const Tensor& x);

/// The part of their graphs that would be destroyed with some handles, for a cycle collector.
struct Owned {
  /// Each reference that those handles and that part hold, as the addresses of holder and held.
  std::vector<std::pair<const void*, const void*>> references;
  /// The user's functions in that part. Their addresses are among the held ones.
  std::vector<const TensorFunction*> checkpoints;
  std::vector<const Function::Backward*> backwards;
};
TENFUSE_API Owned owned_by(std::span<const Tensor* const> handles);

}  // namespace tenfuse::binding
