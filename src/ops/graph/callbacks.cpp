#include "ops/graph/callbacks.hpp"

#include <unordered_map>

namespace tenfuse {
namespace {

/// Follows a graph for as long as it has met every reference to the next object.
class OwnershipWalk {
 public:
  binding::Callbacks from(const autograd::Edge& root) {
    follow(root);
    while (!owned_.empty()) {
      autograd::Node& node = *owned_.back();
      owned_.pop_back();
      if (const Function::Backward* backward = backward_of(node))
        found_.backwards.push_back(backward);
      for (const autograd::Edge& input : node.inputs()) follow(input);
      // No lock is needed: a backward through this node would hold a reference to it.
      for (const autograd::SavedTensor& saved : node.saved()) follow(saved);
    }
    return std::move(found_);
  }

 private:
  bool meets_last(const void* object, int64_t references) {
    return references == 1 || ++met_[object] == references;
  }

  void follow(const autograd::Edge& edge) {
    if (edge.node == nullptr || edge.node->is_leaf()) return;
    if (meets_last(edge.node.get(), edge.node.use_count())) owned_.push_back(edge.node.get());
  }

  // NOLINTNEXTLINE(misc-no-recursion): as deep as checkpoints are nested.
  void follow(const autograd::SavedTensor& saved) {
    follow(saved.edge());
    if (saved.values().use_count() != 1) return;
    const std::shared_ptr<const Checkpointed> checkpoint = checkpoint_of(*saved.values());
    if (checkpoint == nullptr || !meets_last(checkpoint.get(), checkpoint.use_count() - 1)) return;
    found_.checkpoints.push_back(&checkpoint->function);
    for (const autograd::SavedTensor& input : checkpoint->inputs) follow(input);
  }

  std::unordered_map<const void*, int64_t> met_;
  std::vector<autograd::Node*> owned_;
  binding::Callbacks found_;
};

}  // namespace

binding::Callbacks binding::callbacks_owned_by(const Tensor& x) {
  if (!x.defined() || x.state().weak_from_this().use_count() != 1) return {};
  return OwnershipWalk().from(x.state().edge);
}

}  // namespace tenfuse
