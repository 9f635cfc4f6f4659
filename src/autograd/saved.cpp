#include "autograd/saved.hpp"

#include <utility>

#include "autograd/kept.hpp"
#include "core/fail.hpp"

namespace tenfuse::autograd {
namespace {

thread_local SaveHook* hook = nullptr;

}  // namespace

SaveHook::SaveHook() : previous_(std::exchange(hook, this)) {}
SaveHook::~SaveHook() { hook = previous_; }

SavedTensor::SavedTensor(const Tensor& tensor, const Node* owner) {
  if (!tensor.defined()) return;
  if (hook != nullptr) values_ = hook->defer(tensor);
  if (values_ == nullptr) values_ = keep(tensor);
  version_ = tensor.storage()->version();
  edge_ = tensor.state().edge;
  is_output_ = owner != nullptr && edge_.node.get() == owner;
  if (is_output_) edge_.node = nullptr;
}

Tensor SavedTensor::restore(const char* op, const std::shared_ptr<Node>& owner) const {
  const Tensor kept = values_ != nullptr ? values_->get() : Tensor();
  if (!kept.defined()) return {};
  // A snapshot is read-only, and does not have its original's version.
  if (!kept.storage()->read_only() && kept.storage()->version() != version_) {
    fail<InvalidArgument>("backward", "a tensor of shape ", kept.shape(), " that ", op,
                          " saved has been changed in place; change a clone instead");
  }
  Tensor tensor = kept.detach();
  tensor.state().edge = {is_output_ ? owner : edge_.node, edge_.output};
  return tensor;
}

}  // namespace tenfuse::autograd
