#pragma once

#include <memory>

#include "core/tensor_state.hpp"

namespace tenfuse::autograd {

/// Where backward gets a saved tensor: it has been kept, or is made again.
class Deferred {
 public:
  virtual ~Deferred() = default;
  virtual Tensor get() = 0;
};

/// While it lives, it is offered every tensor that this thread saves for backward.
class SaveHook {
 public:
  SaveHook();
  SaveHook(const SaveHook&) = delete;
  SaveHook& operator=(const SaveHook&) = delete;
  virtual ~SaveHook();

  /// What to keep in place of `tensor`; null keeps the tensor.
  virtual std::shared_ptr<Deferred> defer(const Tensor& tensor) = 0;

 private:
  SaveHook* previous_;
};

/// A tensor that backward will need, with its place in the graph.
class SavedTensor {
 public:
  /// `tensor` may be undefined, or an output of `owner`.
  explicit SavedTensor(const Tensor& tensor, const Node* owner = nullptr);

  /// Throws InvalidArgument if the tensor that `op` saved has been changed in place.
  Tensor restore(const char* op, const std::shared_ptr<Node>& owner = nullptr) const;

  const Edge& edge() const { return edge_; }
  /// Null for an undefined tensor.
  const std::shared_ptr<Deferred>& values() const { return values_; }

 private:
  std::shared_ptr<Deferred> values_;
  uint64_t version_ = 0;
  /// For the owner's own output, the edge's node is null: it would be a cycle.
  Edge edge_;
  bool is_output_ = false;
};

}  // namespace tenfuse::autograd
