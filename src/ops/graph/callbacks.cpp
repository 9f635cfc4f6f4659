#include "ops/graph/callbacks.hpp"

#include <unordered_map>

namespace tenfuse {
namespace {

/// Follows a graph for as long as it has met every reference to the next object.
class OwnershipWalk {
 public:
  binding::Owned from(std::span<const Tensor* const> handles) {
    for (const Tensor* handle : handles) {
      if (!handle->defined()) continue;
      const detail::TensorState& state = handle->state();
      if (meets_last(handle, &state, state.weak_from_this().use_count()))
        follow(&state, state.edge);
    }
    while (!owned_.empty()) {
      autograd::Node& node = *owned_.back();
      owned_.pop_back();
      if (const Function::Backward* backward = backward_of(node)) {
        found_.references.emplace_back(&node, backward);
        found_.backwards.push_back(backward);
      }
      for (const autograd::Edge& input : node.inputs()) follow(&node, input);
      // No lock is needed: a backward through this node would hold a reference to it.
      for (const autograd::SavedTensor& saved : node.saved()) follow(&node, saved);
    }
    return std::move(found_);
  }

 private:
  bool meets_last(const void* holder, const void* object, int64_t references) {
    found_.references.emplace_back(holder, object);
    return references == 1 || ++met_[object] == references;
  }

  void follow(const void* holder, const autograd::Edge& edge) {
    if (edge.node == nullptr || edge.node->is_leaf()) return;
    if (meets_last(holder, edge.node.get(), edge.node.use_count())) {
      owned_.push_back(edge.node.get());
    }
  }

  // NOLINTNEXTLINE(misc-no-recursion): as deep as checkpoints are nested.
  void follow(const void* holder, const autograd::SavedTensor& saved) {
    follow(holder, saved.edge());
    const autograd::Deferred* values = saved.values().get();
    if (values == nullptr || !meets_last(holder, values, saved.values().use_count())) return;
    const std::shared_ptr<const Checkpointed> checkpoint = checkpoint_of(*values);
    if (checkpoint == nullptr) return;
    // The function's address stands for its checkpoint.
    const TensorFunction* function = &checkpoint->function;
    if (!meets_last(values, function, checkpoint.use_count() - 1)) return;
    found_.checkpoints.push_back(function);
    for (const autograd::SavedTensor& input : checkpoint->inputs) follow(function, input);
  }

  std::unordered_map<const void*, int64_t> met_;
  std::vector<autograd::Node*> owned_;
  binding::Owned found_;
};

}  // namespace

binding::Owned binding::owned_by(std::span<const Tensor* const> handles) {
  return OwnershipWalk().from(handles);
}

}  // namespace tenfuse
